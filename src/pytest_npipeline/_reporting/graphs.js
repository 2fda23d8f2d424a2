// Draws each element's data-graph as SVG. A sub-pipeline is laid out first, and is then one big node
// of its parent. Users' text goes in through textContent only.
(() => {
  const PAD = 10;
  const HEADER = 44;
  const SMALLEST_SCALE = 0.7; // a wider graph scrolls

  function add(parent, name, attributes = {}, text = "") {
    const element = document.createElementNS("http://www.w3.org/2000/svg", name);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  function move(element, x, y) {
    element.setAttribute("transform", `translate(${x} ${y})`);
  }

  function drawNode(parent, node) {
    const nests = node.children.length > 0;
    const group = add(parent, "g", { class: `node ${node.level}${nests ? " nests" : ""}` });
    add(group, "title", {}, [node.id, ...node.paths].join("\n"));
    const box = add(group, "rect", { rx: 6 });
    const labels = [
      add(group, "text", { x: PAD, y: 19, class: "name" }, node.id),
      add(group, "text", { x: PAD, y: 35, class: "detail" }, node.detail),
    ];
    let width = Math.max(...labels.map((label) => label.getComputedTextLength()));
    let height = node.detail ? HEADER : 29;
    for (const child of node.children) {
      const inner = add(group, "g");
      const size = drawGraph(inner, child);
      move(inner, PAD, height);
      width = Math.max(width, size.width);
      height += size.height + PAD;
    }
    width += 2 * PAD;
    box.setAttribute("width", width);
    box.setAttribute("height", height);
    return { group, width, height };
  }

  function drawGraph(parent, { nodes, edges }) {
    const graph = new dagre.graphlib.Graph();
    graph.setGraph({ rankdir: "LR", nodesep: 16, ranksep: 26, marginx: 2, marginy: 2 });
    // By number, since dagre keeps nodes in plain objects and an id could be "constructor".
    const keys = new Map(nodes.map((node, index) => [node.id, `n${index}`]));
    for (const node of nodes) graph.setNode(keys.get(node.id), drawNode(parent, node));
    for (const [source, target, text] of edges) {
      const label = add(parent, "text", { class: "detail", "text-anchor": "middle" }, text);
      const size = text ? { width: label.getComputedTextLength(), height: 14 } : {};
      graph.setEdge(keys.get(source), keys.get(target), { label, ...size });
    }
    dagre.layout(graph);
    for (const key of graph.nodes()) {
      const { group, x, y, width, height } = graph.node(key);
      move(group, x - width / 2, y - height / 2);
    }
    for (const key of graph.edges()) {
      const { label, points, x = 0, y = 0 } = graph.edge(key);
      const line = points.map((point) => `${point.x},${point.y}`).join(" ");
      add(parent, "polyline", { points: line, "marker-end": "url(#arrow)" });
      move(label, x, y + 4);
    }
    return graph.graph();
  }

  const definitions = add(document.body, "svg", { width: 0, height: 0 });
  const arrow = { id: "arrow", markerWidth: 6, markerHeight: 6, refX: 6, refY: 3, orient: "auto" };
  add(add(definitions, "marker", arrow), "path", { d: "M0 0L6 3L0 6z" });

  for (const holder of document.querySelectorAll("[data-graph]")) {
    const svg = add(holder, "svg");
    const { width, height } = drawGraph(svg, JSON.parse(holder.dataset.graph));
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    svg.style.width = `clamp(${width * SMALLEST_SCALE}px, 100%, ${width}px)`;
  }
})();
