// The sections of the chosen kernel. One with nothing to show is hidden.

class KernelView {
  // `go` takes the reader to a place within this kernel.
  constructor(sources, go) {
    this.go = go;
    this.occupancy = new Occupancy((block, ns) => go({ section: "timeline", block, ns }));
    this.timeline = new Timeline({
      what: ["Block", "blocks"],
      describe: describeRegion,
      onview: (from, to) => this.occupancy.mark(from, to),
    });
    this.units = new Units();
    this.source = new Source(sources);
    this.sections = [
      section("kernel", "Kernel", ""),
      section("findings", "Findings", "Findings"),
      section("timeline", "Timeline", "Timeline"),
      section("occupancy", "SM occupancy", "SM occupancy"),
      section("units", "Units", "Units over time"),
      section("roles", "Time per role", "Time per role"),
      section("source", "Source", "Source"),
      section("counters", "Counters", "Counters"),
      section("probes", "Probes", "Probes"),
    ];
  }

  show(kernel) {
    const it = kernel.details;
    this.occupancy.show(it?.occupancy, it?.timeline?.blocks ?? []);
    this.units.show(it?.tracks);
    const bodies = {
      kernel: heading(kernel),
      findings: it && findings(it, ({ file, line }) => this.go({ section: "source", file, line })),
      timeline: it?.timeline && this.timeline.node,
      occupancy: it?.occupancy && this.occupancy.node,
      units: it?.tracks && this.units.node,
      roles: it?.roles && timePerRole(it.roles),
      source: this.source.show(it?.listing),
      counters: it?.counters && counters(it.counters),
      probes: it?.probes.length && list(it.probes),
    };
    fill(this.sections[0].title, kernel.name);
    for (const { node, body } of this.sections) {
      node.hidden = !bodies[node.id];
      fill(body, bodies[node.id] || null);
    }
    return this.timeline.show(it?.timeline);
  }

  // The finding or the line that a place names, marked. A place's block is put in the timeline.
  async find({ finding, file, line, block, ns }) {
    if (block !== undefined) await this.timeline.showBlock(block, ns);
    const cards = [...this.sections[1].body.querySelectorAll(".finding")];
    cards.forEach((it, number) => it.classList.toggle("target", number === finding));
    return this.source.mark(file, line) ?? cards[finding];
  }
}

function heading({ full_name, facts, verdict, notes: remarks, missing, details }) {
  return [
    full_name && el("p", el("code", full_name)),
    el("p.faint", dotted(facts)),
    verdict && el("p.verdict", verdict.text),
    verdict && el("div.loads", verdict.loads.map(([unit, share, percent]) =>
      el("div", `${unit} ${percent}`, meter(share)))),
    notes([missing, ...remarks].filter(Boolean)),
    details && el("p.faint", details.facts.join(" ")),
  ];
}

function describeRegion(block, event) {
  const regionOf = (it) => block.regions[block.region[it]].name;
  const { isTicks, lane } = block.rowOf[event];
  const waker = block.waker[event];
  return [regionOf(event), [
    ["lane", `block ${block.number}, ${lane.name}`],
    [isTicks ? "at" : "start", exactly(block.start_ns[event])],
    !isTicks && ["duration", exactly(block.duration_ns[event])],
    !isTicks && block.cycles && ["cycles", whole(block.cycles[event])],
    block.values.has(event) && ["value", String(block.values.get(event))],
    waker >= 0 && ["ended by", `${block.rowOf[waker].lane.name}: ${regionOf(waker)}`],
  ]];
}
