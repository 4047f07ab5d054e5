// Unpacks the series of packing.py. Their levels, steps and noise are computed in Python.
async function unpack() {
  const bytes = Uint8Array.from(atob(document.getElementById("packed").text), (c) => c.charCodeAt(0));
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  return data.series.map(([place, test, metric, emulated, span, body]) => {
    const machine = data.machines[place];
    const [name, label, family, unit, exact] = data.metrics[metric];
    const [op, check, backend, id] = machine.tests[test];
    const where = machine.name + (emulated ? `, ${machine.emulation}` : "");
    const runs = () => data.spans[span].map((k) => machine.runs[k]);
    const address = () => addressOf(["series", where.replace(/,? /g, "-"), backend, op, check, id, name]);
    return { op, check, backend, id, where, emulated, label, family, unit, exact, runs, address, body };
  });
}

function pointsOf(series) {
  const runs = series.runs();
  const flat = { unit: series.body, values: runs.map(() => 1), noise: 0, starts: [0], levels: [1], steps: [] };
  const { unit, values, noise, starts, levels, steps, errors, jump } = series.body.values ? series.body : flat;
  return runs.map((run, k) => {
    const level = unit * levels[starts.findLastIndex((start) => start <= k)];
    const ratio = Math.exp(2 * Math.max(noise, (unit * errors?.[k]) / level || 0));
    const old = runs[k - 1]?.[2] ?? {};
    const updates = Object.entries(run[2])
      .filter(([name, version]) => (old[name] ?? version) !== version)
      .map(([name, version]) => `${name} ${old[name]} → ${version}`);
    return { run, value: unit * values[k], level, ratio, updates, isStep: steps.includes(k), isJump: k >= jump };
  });
}
