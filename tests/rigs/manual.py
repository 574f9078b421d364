"""Follows a page of the manual as a reader would, in one bash, and compares what the page shows.

In a `console` block, each `$ ` line is run. It must exit 0, unless `echo $?` follows it, and must
print the lines below it. A `toml` block whose first line is `# NAME` is saved as that file.

Only addresses and sample inputs are replaced. In the output shown, `...` stands for any text or any
lines, and times may differ. A score or a box's side may be off by 0.05, as CPUs differ.
A key's id or a digest may be any that stays the same on the page.
"""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from markdown_it import MarkdownIt

from rigs.broker import Mosquitto, Wire
from rigs.corpus import ROOT
from rigs.fleet import clean_environment
from rigs.waiting import until

_ID = r"\b(?:[0-9a-f]{16}|[0-9a-f]{12}|[0-9a-f]{8})\b"
_TIME = r"\d{4}-\d\d-\d\dT[\d:+]+|[\d.]+ m?s\b"
_FRACTION = r"\b0\.\d{3,}\b"
_ANSWER = r"(?<=\[y/N\]: )[yn]$"
# A terminal shows these as bars, which are gone when the command ends.
_PROGRESS = re.compile(r"\d+ [a-z_ ()]+(, \d+ [a-z_ ()]+)*")
# They change nothing, so they are run again until the devices have caught up.
_READS = ("modeldrop status", "modeldrop history")
_LOG_SUBSCRIPTIONS = "log_type information\nlog_type subscribe"


def blocks(page):
    """The language and text of each fenced block."""
    tokens = MarkdownIt().parse(page.read_text())
    return [(token.info, token.content) for token in tokens if token.type == "fence"]


def commands(console):
    """Each command of a `console` block, with the lines that are shown below it."""
    found = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", console, re.MULTILINE)
    assert found, f"no line of this block begins with `$ `:\n{console}"
    return found


def matches(shown, printed, ids):
    """Whether `printed` is what a page shows. `ids` gains the real id for each new one shown."""
    pattern, seen, fractions = "", set(), {}
    for line in _lines(re.sub(_ANSWER, "", shown, flags=re.MULTILINE)):
        if line == "...":
            pattern += r"(?:.*\n)*"
            continue
        for part in re.split(rf"({_TIME}|{_FRACTION}|{_ID}| ?\.\.\. ?)", line):
            if part.strip() == "...":
                pattern += ".*"
            elif re.fullmatch(_TIME, part):
                pattern += f"(?:{_TIME})"
            elif re.fullmatch(_FRACTION, part):
                fractions[name := f"f{len(fractions)}"] = float(part)
                pattern += rf"(?P<{name}>[01]\.\d+)"
            elif not re.fullmatch(_ID, part) or part in ids:
                pattern += re.escape(ids.get(part, part))
            else:
                pattern += f"(?P=x{part})" if part in seen else f"(?P<x{part}>{_ID})"
                seen.add(part)
        pattern += "\n"
    # The reader's Enter is not part of what the command prints.
    lines = _lines(printed.replace("[y/N]: ", "[y/N]:\n"))
    found = re.fullmatch(pattern, "".join(f"{x}\n" for x in lines if not _PROGRESS.fullmatch(x)))
    if not found or any(abs(float(found[name]) - x) > 0.05 for name, x in fractions.items()):
        return False
    ids.update({written: found[f"x{written}"] for written in seen})
    return True


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


class Reader:
    """Owns a broker, a shell in `folder`, and whatever that leaves running in the background."""

    def __init__(self, folder, **environment):
        self.folder = folder
        self.broker = broker = Mosquitto(folder / ".broker", _LOG_SUBSCRIPTIONS)
        self._ids, self._outputs, self._status = {}, [], 0
        self._keyboard, self._terminal = pty.openpty()
        (folder / ".output").mkdir()
        environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(folder),
            "XDG_STATE_HOME": str(folder / ".state"),
            "MODELDROP_BROKER": broker.url,
            "PYTHONUNBUFFERED": "1",
        }
        self._shell = subprocess.Popen(
            ["bash", "--norc"],
            cwd=folder,
            env=clean_environment() | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[self._terminal],
            start_new_session=True,
        )
        for client in ("mosquitto_pub", "mosquitto_sub"):
            self.run(f'{client}() {{ command {client} -h 127.0.0.1 -p {broker.port} "$@"; }}')

    def close(self):
        os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()
        self.broker.stop()
        os.close(self._keyboard)
        os.close(self._terminal)
        for output in [*self._outputs, *self.folder.glob("*.log")]:
            assert "Traceback" not in output.read_text(), output.read_text()

    def follow(self, page, inputs, addresses=None):
        """`inputs` maps the page's sample files to real ones, and `addresses` its URLs."""
        for name, source in inputs.items():
            (self.folder / name).symlink_to(source)
        for language, text in blocks(ROOT / page):
            for written, real in (addresses or {}).items():
                text = text.replace(written, real)
            if language == "toml":
                (self.folder / re.match(r"# (\S+)\n", text)[1]).write_text(text)
            elif language == "console":
                steps = commands(text)
                for (command, shown), (after, _) in zip(steps, [*steps[1:], ("", "")], strict=True):
                    self._step(command, shown, may_fail=after == "echo $?")

    def run(self, command):
        """Returns what it printed."""
        self._outputs.append(output := self.folder / ".output" / str(len(self._outputs)))
        redirected = f"{{ {command}\n}} <&{self._terminal} >{output} 2>&1"
        print(f"(exit {self._status}); {redirected}; echo $?", file=self._shell.stdin, flush=True)
        self._status = int(self._shell.stdout.readline())
        return output.read_text()

    def _step(self, command, shown, may_fail):
        for answer in re.findall(_ANSWER, shown, re.MULTILINE):
            os.write(self._keyboard, f"{answer}\n".encode())

        def is_as_shown():
            printed = self.run(command)
            print(f"$ {command}\n{printed}", end="")
            return (may_fail or not self._status) and matches(shown, printed, self._ids)

        if command.startswith(_READS):
            until(is_as_shown, what=f"`{command}` shows\n{shown}")
        else:
            assert is_as_shown(), f"`{command}` exits {self._status}, and the page shows\n{shown}"
        # A reader takes longer to type the next command than these take to start.
        if device := re.match(r"modeldrop run .*--device (\S+)", command):
            self._wait_for(device[1])
        elif topic := re.match(r"mosquitto_sub -t (\S+)", command):
            until(lambda: f" {topic[1]}\n" in self.broker.log(), what=command)

    def _wait_for(self, device):
        with closing(Wire(self.broker.port)) as wire:
            wire.subscribe(f"+/devices/{device}/health")
            until(lambda: any(json.loads(m.payload)["ready"] for m in wire.messages), what=device)
