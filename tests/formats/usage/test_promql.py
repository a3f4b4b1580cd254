import pytest

from packhorse.formats.usage.promql import parse_selector


@pytest.mark.parametrize(
    ("text", "matchers"),
    [
        ("namespace=shop, pod=~web-.*", ['namespace="shop"', 'pod=~"web-.*"']),
        ("{namespace=\"shop\", pod!~'a,b=c',}", ['namespace="shop"', "pod!~'a,b=c'"]),
        (r"pod=~web-\d{1,3},zone!=", [r'pod=~"web-\\d{1,3}"', 'zone!=""']),
        ('team=a"} or vector(1) #', [r'team="a\"} or vector(1) #"']),
    ],
)
def test_values_are_quoted_once(text, matchers):
    assert parse_selector(text) == matchers


@pytest.mark.parametrize("text", ["", "{}", "web", 'pod="open', 'pod="a" or b', "a.b=c", 'pod=~"open'])
def test_what_is_no_selector_is_refused(text):
    with pytest.raises(ValueError, match="not a selector"):
        parse_selector(text)
