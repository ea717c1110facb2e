"""The one screen with which the report of a program opens."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tirx_prof.analysis.finding import describe_place
from tirx_prof.report import phrases
from tirx_prof.report.digest import Digest, KernelRow, Lead, all_ranks_ns
from tirx_prof.report.ranks import Folded, as_ranges
from tirx_prof.support import text

if TYPE_CHECKING:
    from tirx_prof.report.capture import Capture

_WIDTH = 100
_MOST_ROWS, _MOST_FINDINGS, _MOST_REMARKS = 10, 5, 4
_FINDING_LINES = 14  # beyond these, findings come without their evidence and advice


def overview(capture: "Capture") -> str:
    """The table by GPU time, idle time, leading findings, what was not examined, and warnings."""
    digest = Digest(capture)
    program = digest.recording.program
    names = list(dict.fromkeys(it.name for it in program.processes)) if program else []
    subject = " on ".join(filter(None, [phrases.some_of(names), digest.recording.devices]))
    head = [subject, phrases.totals(digest), *phrases.cautions(digest)]
    outliers = [
        f"Outliers in {row.short_name}: {apart}"
        for row in digest.rows
        if (apart := phrases.outliers(row))
    ]
    not_examined = _first(list(phrases.not_examined(digest)), "reasons")
    warnings = _first([f"warning: {it}" for it in capture.warnings], "warnings")
    paragraphs = [
        wrapped(head),
        [table(digest, digest.rows, _MOST_ROWS), *wrapped(_first(outliers, "kernels' outliers"))]
        if digest.rows
        else [],
        wrapped(_first(list(phrases.idle_time(digest)), "lines on idle time")),
        list(_findings(digest)),
        ["Not examined:", *wrapped(f"- {it}" for it in not_examined)] if not_examined else [],
        [text.printable(it) for it in warnings],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def table(digest: Digest, rows: Sequence[KernelRow], most: int) -> str:
    """These rows of the table; those beyond the first `most` are added up in one."""
    shown = rows if len(rows) <= most + 1 else rows[:most]
    cells = [
        [
            row.short_name,
            row.time.grid,
            as_ranges(row.times.ranks),
            f"{row.time.launches:,}",
            text.duration(row.time.total_ns),
            text.duration(row.time.mean_ns),
            phrases.percent(row.time.share),
            phrases.brief_verdict(row.verdict),
        ]
        for row in shown
    ]
    if rest := rows[len(shown) :]:
        ranks = len(digest.recording.ranks)
        launches = sum(it.launches for row in rest for it in row.times.by_rank.values())
        total_ns = sum(map(all_ranks_ns, rest))
        cells.append(
            [
                f"{len(rest):,} more rows" + (", mean of the ranks" if ranks > 1 else ""),
                *("", ""),
                f"{launches / ranks:,.0f}",
                text.duration(total_ns / ranks),
                text.duration(total_ns / launches),
                phrases.percent(digest.share_of(rest)),
                "",
            ]
        )
    header = ["kernel", "grid", "ranks", "launches", "total", "mean", "share", "bound by"]
    used = [at for at in range(len(header)) if any(row[at] for row in cells)]
    return text.table([header[at] for at in used], ([row[at] for at in used] for row in cells))


def wrapped(sentences: Iterable[str], indent: str = "") -> list[str]:
    """Sentences as printable lines that fit a terminal."""
    return [
        line
        for sentence in sentences
        for line in textwrap.wrap(
            text.printable(sentence),
            _WIDTH,
            initial_indent=indent,
            subsequent_indent=indent or "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    ]


def _first(lines: list[str], what: str) -> list[str]:
    rest = len(lines) - _MOST_REMARKS
    return lines if rest < 2 else [*lines[:_MOST_REMARKS], f"{rest:,} more {what} are in the JSON"]


def _findings(digest: Digest) -> Iterator[str]:
    findings = digest.findings
    if not findings:
        if digest.examined:
            yield phrases.nothing_found(digest)
        return
    is_program = digest.recording.program is not None
    yield f"Findings, by what they would save {'the program' if is_program else 'a launch'}:"
    lines = 0
    for number, folded in enumerate(findings[:_MOST_FINDINGS], 1):
        own = _finding(digest, number, folded, in_full=lines < _FINDING_LINES)
        lines += len(own)
        yield from own
    if rest := findings[_MOST_FINDINGS:]:
        most = text.duration(rest[0].typical.saved_ns)
        yield f"{phrases.counted(len(rest), 'more finding')}, of at most {most} each."


def _finding(digest: Digest, number: int, folded: Folded[Lead], *, in_full: bool) -> list[str]:
    lead = folded.typical
    finding = lead.finding
    kernel = f"{digest.short_name(lead.examined)}: " if lead.examined else ""
    gain = " ".join(filter(None, [phrases.gain(lead), phrases.ranks_of(folded)]))
    title = f"{number}. {kernel}{finding.title}"
    if not in_full:
        place = "".join(f", at {it}" for it in finding.frames[-1:])
        return [text.printable(title + place), *wrapped([gain], "   ")]
    return [
        text.printable(title),
        *wrapped([gain], "   "),
        *(text.printable(f"   {line}") for line in describe_place(finding.frames)),
        *wrapped([*finding.evidence, f"Try: {finding.advice}"], "   "),
    ]
