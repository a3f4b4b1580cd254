"""Converts other systems' files that a test has written."""

import io
import textwrap

import pytest

from packhorse.client import ImportOptions, InvalidJobError, check_files, import_files
from packhorse.formats.schema.tidy_yaml import write_yaml


class Bench:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, content):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(content).lstrip("\n").encode() if isinstance(content, str) else content)
        return path

    def read(self, *paths, **options):
        """The jobs by name. What `import` would print is held to mean the same."""
        found = import_files(*paths, options=ImportOptions(**options))
        write_yaml(found.jobs, printed := io.StringIO())
        assert check_files(self.write(".printed", printed.getvalue().encode())) == found.filled_in()
        self.printed, self.secrets = printed.getvalue(), {each.name: each.value for each in found.secrets}
        self.notes = [str(each).replace(f"{self.folder}/", "") for each in found.notes]
        return {each["name"]: each for each in found.jobs}

    def jobs(self, *texts, **options):
        return self.read(*(self.write(f"file{at or ''}", each) for at, each in enumerate(texts)), **options)

    def job(self, *texts, **options):
        [job] = self.jobs(*texts, **options).values()
        return job

    def refusal(self, *texts, **options):
        with pytest.raises(InvalidJobError) as caught:
            self.jobs(*texts, **options)
        return "\n".join(map(str, caught.value.problems)).replace(f"{self.folder}/", "")

    def noted(self, *words):
        return any(all(word in each for word in words) for each in self.notes)
