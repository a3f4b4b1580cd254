"""A shard polls, passes on only what is new, and leaves every decision to the leader."""

from packhorse.master.shards.messages import Admit, Close, Instructions, PollEvery, Send
from packhorse.master.shards.shard import Shard


class Rig:
    def __init__(self, links=1):
        self.shard, self.sent, self.closed, self.now_s = Shard(self, heartbeat="same"), [], [], 0.0
        self.links = [self.shard.open("/link", "Bearer x", secure=True) for _ in range(links)]
        self.obey(*map(Admit, self.links))
        self.shard.take_news(0)

    def admit(self, link):
        pass

    def send(self, link, messages):
        self.sent.append((self.now_s, link, *messages))

    def close(self, link):
        self.closed.append(link)

    def obey(self, *steps, poll="poll"):
        self.shard.obey(Instructions(poll, list(steps)), self.now_s)

    def greet(self):
        for link in self.links:
            self.shard.receive(link, "hello", self.now_s)
        self.obey(*(PollEvery(link, 10) for link in self.links))
        self.shard.take_news(0)
        return self

    def wait(self, seconds, leader="leads"):
        for _ in range(seconds):
            self.now_s += 1
            if leader != "is frozen":
                self.obey(poll="poll" if leader == "leads" else None)
            self.shard.run_timers(self.now_s)


def test_agents_that_connect_together_are_polled_evenly_and_once_in_each_interval():
    rig = Rig(1000).greet()
    rig.wait(30)
    in_each_second = [sum(at == second for at, *_ in rig.sent) for second in range(1, 31)]
    assert (len(rig.sent), min(in_each_second) >= 95, max(in_each_second) <= 105) == (3000, True, True)


def test_an_answer_without_news_is_passed_on_as_a_number_and_is_not_urgent():
    rig = Rig(2).greet()
    rig.shard.receive(1, "same", 1)
    assert not rig.shard.has_urgent_news
    rig.shard.receive(2, "a report", 1)
    news = rig.shard.take_news(0)
    assert (news.heard, news.messages) == ([1], [(2, "a report")])


def test_a_busy_link_is_not_polled():
    rig = Rig().greet()
    for _ in range(10):
        rig.obey(Send([1], "order"))
        rig.shard.receive(1, "a report", rig.now_s)
        rig.wait(3)
    assert {message for *_, message in rig.sent} == {"order"}


def test_a_message_that_can_wait_goes_first_with_the_next_one():
    rig = Rig().greet()
    rig.obey(Send([1], "forget", can_wait=True))
    assert not rig.sent
    rig.obey(Send([1], "order"))
    assert rig.sent == [(0, 1, "forget", "order")]


def test_agents_are_not_kept_with_a_master_that_is_frozen_or_does_not_lead():
    for leader in ("is frozen", "stands by"):
        rig = Rig(20).greet()
        rig.wait(30, leader)
        assert max((at for at, *_ in rig.sent), default=0) <= 2
        rig.wait(2)
        assert {link for at, link, _ in rig.sent if at > 30} == set(rig.links)


def test_a_link_is_closed_if_its_agent_says_nothing_but_not_if_the_leader_is_slow():
    rig = Rig(2)
    rig.shard.receive(2, "hello", 0)
    rig.wait(60)
    assert (rig.closed, rig.shard.take_news(0).closed) == ([1], [1])


def test_the_end_of_a_link_never_overtakes_its_messages():
    rig = Rig().greet()
    for number in range(1200):
        rig.shard.receive(1, number, 0)
    rig.shard.note_closed(1)
    batches = [rig.shard.take_news(0) for _ in range(3)]
    assert [message for each in batches for _, message in each.messages] == list(range(1200))
    assert [each.closed for each in batches] == [[], [], [1]]


def test_a_shard_says_when_its_backlog_is_old_enough_to_make_machines_seem_silent():
    rig = Rig().greet()
    for number in range(1700):
        rig.shard.receive(1, number, 0 if number < 1200 else 2)
    assert [rig.shard.take_news(now_s).behind for now_s in (0.5, 1.5, 2.5, 9)] == [False, True, False, False]


def test_instructions_for_a_link_that_has_gone_are_ignored():
    rig = Rig().greet()
    rig.shard.note_closed(1)
    rig.obey(Send([1], "order"), PollEvery(1, 3), Admit(1), Close(1))
    rig.wait(20)
    assert (rig.sent, rig.closed) == ([], [])
