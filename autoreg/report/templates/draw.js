const config = { responsive: true, displayModeBar: false };
for (const plot of document.querySelectorAll("[data-figure]")) {
  const { data, layout } = JSON.parse(plot.dataset.figure);
  Plotly.newPlot(plot, data, layout, config);
}
