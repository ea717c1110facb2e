// How busy each unit of the GPU is over a launch without probes, one strip a unit.

const UNIT_HEIGHT = 56;

class Units {
  constructor() {
    this.canvas = set(el("canvas"), { role: "img", onpointerleave: hideTip });
    this.canvas.onpointermove = (event) => this.hover(event);
    this.holder = el("div.holder", this.canvas);
    const method = "From PM sampling of a replay without probes. A strip's top is the unit's peak.";
    this.node = el("div", el("p.faint", method), this.holder);
    keepDrawn(this.holder, () => this.draw());
  }

  show(data) {
    Object.assign(this, { data, plot: null });
    if (!data) return;
    this.canvas.ariaLabel = data.units.map((it) => `${it.name} ${it.mean}`).join(", ");
    requestAnimationFrame(() => this.draw());
  }

  draw() {
    if (!this.holder.isConnected || !this.data) return;
    const { edges_ns, units } = this.data;
    const height = AXIS + units.length * UNIT_HEIGHT + 4;
    const plot = (this.plot = new Plot(this.canvas, height, 0, edges_ns.at(-1)));
    const { pen, theme } = plot;
    plot.grid();
    units.forEach(({ name, percents, mean }, row) => {
      const floor = AXIS + (row + 1) * UNIT_HEIGHT;
      const y = (percent) => floor - (Math.min(percent, 100) / 100) * (UNIT_HEIGHT - 10);
      for (const it of [0, 100]) plot.box(theme.rule, plot.left, y(it), plot.right - plot.left, 1);
      plot.text(theme.ink, name, plot.left - 8, y(65), plot.left, "right");
      plot.text(theme.faint, `mean ${mean}`, plot.left - 8, y(25), plot.left, "right");
      pen.beginPath();
      pen.moveTo(plot.left, floor);
      percents.forEach((percent, i) => {
        pen.lineTo(plot.x(edges_ns[i]), y(percent));
        pen.lineTo(plot.x(edges_ns[i + 1]), y(percent));
      });
      pen.lineTo(plot.right, floor);
      pen.fillStyle = colourOf(row);
      pen.fill();
    });
    plot.axis();
  }

  hover(event) {
    const { edges_ns, units } = this.data;
    const ns = this.plot?.time(event.offsetX);
    const at = bisect(edges_ns.length, (i) => edges_ns[i] > ns) - 1;
    if (at < 0 || at + 1 >= edges_ns.length) return hideTip();
    const title = `${exactly(edges_ns[at])} to ${exactly(edges_ns[at + 1])}`;
    return showTip(event, title, units.map((it) => [it.name, `${it.percents[at]}%`]));
  }
}
