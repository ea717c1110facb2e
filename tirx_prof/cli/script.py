"""The part of `tirx-prof run` that lives in the script's process."""

import sys
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tirx_prof.capture.file import save_recording
from tirx_prof.capture.recording import Recording
from tirx_prof.report.capture import Capture
from tirx_prof.report.program_json import json_text, report_json
from tirx_prof.report.terminal import overview
from tirx_prof.session.selection import Selection
from tirx_prof.support import tvm_packages
from tirx_prof.support.errors import DataWarning, Error
from tirx_prof.support.files import write_text
from tirx_prof.support.job import say_on_stderr

if TYPE_CHECKING:
    from tirx_prof.session.api import Session

STDOUT = "-"
_SAVING_SHARE = 0.03  # of the script's time


@dataclass(frozen=True)
class RunOptions:
    """What the command line asked for. `json` is a file, or `STDOUT`."""

    selection: Selection
    output: Path
    quiet: bool
    json: str | None = None


class ScriptRun:
    """Keeps a session around the script, saves its capture as it grows, and reports at the end."""

    def __init__(self, options: RunOptions) -> None:
        self._options, self._say = options, say_on_stderr
        self._session: Session | None = None
        self._obstacle: str | None = None
        self._has_seen_tvm = False
        self._saving = threading.Lock()
        self._saved, self._next_save = (0, 0), 0.0

    def notice_imports(self) -> None:
        """The script has imported a library that can use the GPU."""
        if tvm_packages.loaded() and not self._has_seen_tvm:
            from tirx_prof.codegen.callback import back_up_tvm_callback

            self._has_seen_tvm = True
            try:
                back_up_tvm_callback(self._say)
            except Error as error:  # a release that does not fit
                self._say(f"warning: {error}")
        try:
            if self._session:
                self._session.notice_imports()
            elif self._obstacle is None:
                self._start()
        except Exception as error:  # a fault of ours must not become the script's
            self._obstacle = str(error)

    def finish(self) -> None:
        """Save the capture, and print the report."""
        with self._saving:
            session, self._session = self._session, None
        recording = session.stop() if session else None
        if not (recording and recording.program and len(recording.program.launches)):
            unused = "it ran nothing on the GPU" if session else "it imported no GPU library"
            reasons = [self._obstacle or unused, *(recording.warnings if recording else ())]
            self._say(f"nothing was profiled in this process: {'; '.join(reasons)}")
            return
        is_saved = self._save(recording)
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            capture = Capture(recording)
        if self._options.quiet or self._options.json == STDOUT:
            self._say("\n".join(f"warning: {warning}" for warning in capture.warnings))
        else:
            self._say(overview(capture))
        if is_saved:
            more = "tirx-prof report FILE [--kernel NAME] [--html OUT]"
            self._say(f"wrote {self._options.output}; see more with: {more}")
        if self._options.json:
            self._write_json(json_text(report_json(capture)) + "\n", self._options.json)

    def _start(self) -> None:
        from tirx_prof.session.api import Session

        say = (lambda _: None) if self._options.quiet else self._say
        session = Session(self._options.selection, say, self._save_now_and_then)
        session.start(is_late=False)
        self._session = session

    def _save_now_and_then(self) -> None:
        """So that a script that is killed leaves what it had."""
        with self._saving:
            session, started = self._session, time.monotonic()
            if session and session.progress != self._saved and started >= self._next_save:
                self._saved = session.progress
                is_saved = self._save(session.recording())
                wait_s = (time.monotonic() - started) / _SAVING_SHARE
                self._next_save = started + wait_s if is_saved else float("inf")

    def _save(self, recording: Recording) -> bool:
        try:
            save_recording(recording, self._options.output)
        except Error as error:
            self._say(f"error: {error}")
            return False
        return True

    def _write_json(self, content: str, target: str) -> None:
        try:
            if target != STDOUT:
                write_text(target, content)
            elif sys.__stdout__:
                print(content, end="", file=sys.__stdout__, flush=True)
        except Error as error:
            self._say(f"error: {error}")
