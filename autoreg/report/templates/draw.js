const config = { responsive: true, displayModeBar: false };
for (const plot of document.querySelectorAll("[data-figure]")) {
  const { data, layout } = JSON.parse(plot.dataset.figure);
  // On a touch screen, dragging must scroll the page and not zoom the figure.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  plot.replaceChildren(); // the hint for viewers that run no scripts
  Plotly.newPlot(plot, data, layout, config);
}
// Plotly follows the window's size on a timer, which printing does not wait for.
matchMedia("print").addEventListener("change", () => {
  for (const plot of document.querySelectorAll("[data-figure]")) Plotly.relayout(plot, { autosize: true });
});
