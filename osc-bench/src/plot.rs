//! Draws a sweep as an SVG: latency and bandwidth against size, and rate against threads.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::case::Case;
use crate::size::Size;
use crate::stopwatch::Timing;

const PANEL: (u32, u32) = (480, 440);
const FONT: &str = "sans-serif";

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

#[derive(Clone, Copy, PartialEq)]
enum Panel {
    Latency,
    Bandwidth,
    Rate,
}

/// A label, and the cases on the curve as indices, by their value on the x axis.
type Curve = (String, BTreeMap<usize, usize>);

impl Panel {
    /// The curves of two points or more.
    fn curves(self, cases: &[Case]) -> Vec<Curve> {
        let mut curves: Vec<Curve> = Vec::new();
        for (index, &Case { workload, size, threads, .. }) in cases.iter().enumerate() {
            let is_smallest = cases.iter().all(|c| c.workload != workload || c.size >= size);
            let (label, x) = match self {
                Self::Rate if is_smallest => (format!("{workload}, {}", Size(size)), threads),
                Self::Rate => continue,
                Self::Bandwidth if !workload.moves_size() => continue,
                _ if threads == 1 => (workload.to_string(), size),
                _ => (format!("{workload}, {threads} threads"), size),
            };
            match curves.iter_mut().find(|(other, _)| *other == label) {
                Some((_, points)) => drop(points.insert(x, index)),
                None => curves.push((label, BTreeMap::from([(x, index)]))),
            }
        }
        curves.retain(|(_, points)| points.len() > 1);
        curves
    }

    /// The caption, and the names of the axes.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::Latency => ["Latency", "size", "ns per operation"],
            Self::Bandwidth => ["Bandwidth", "size", "MB/s"],
            Self::Rate => ["Rate", "threads", "million operations/s"],
        }
    }

    fn y(self, case: &Case, ns_per_op: f64) -> f64 {
        match self {
            Self::Latency => ns_per_op,
            Self::Bandwidth => case.size as f64 * 1e3 / ns_per_op,
            Self::Rate => 1e3 / ns_per_op,
        }
    }

    fn x_label(self, x: f64) -> String {
        let x = x.round() as usize;
        if self == Self::Rate { x.to_string() } else { Size(x).to_string() }
    }
}

fn panels(cases: &[Case]) -> Vec<(Panel, Vec<Curve>)> {
    let all = [Panel::Latency, Panel::Bandwidth, Panel::Rate].map(|p| (p, p.curves(cases)));
    all.into_iter().filter(|(_, curves)| !curves.is_empty()).collect()
}

/// Whether `cases` make any curve.
pub fn can_draw(cases: &[Case]) -> bool {
    !panels(cases).is_empty()
}

/// Writes the panels that `results` have curves for. Bars span the fastest and slowest trial.
pub fn draw(path: &Path, title: &str, results: &[(Case, Timing)]) -> Result<()> {
    let panels = panels(&results.iter().map(|&(case, _)| case).collect::<Vec<_>>());
    let mut svg = String::new();
    {
        let extent = (PANEL.0 * panels.len() as u32, PANEL.1);
        let page = SVGBackend::with_string(&mut svg, extent).into_drawing_area();
        page.fill(&WHITE)?;
        let areas =
            page.margin(8, 0, 0, 0).titled(title, (FONT, 20))?.split_evenly((1, panels.len()));
        for (area, (panel, curves)) in areas.iter().zip(&panels) {
            draw_panel(area, *panel, curves, results)?;
        }
        page.present()?;
    }
    fs::write(path, svg).with_context(|| format!("cannot write the plot to {}", path.display()))
}

fn draw_panel(
    area: &DrawingArea<SVGBackend, Shift>,
    panel: Panel,
    curves: &[Curve],
    results: &[(Case, Timing)],
) -> Result<()> {
    let point = |(&x, &index): (&usize, &usize)| {
        let (case, timing) = &results[index];
        (x as f64, [timing.fastest, timing.median, timing.slowest].map(|ns| panel.y(case, ns)))
    };
    let all = || curves.iter().flat_map(|(_, points)| points).map(point);
    let (left, right) = bounds(all().map(|(x, _)| x));
    let (low, high) = bounds(all().flat_map(|(_, ys)| ys));
    let decades = 10_f64.powf(low.log10().floor())..10_f64.powf((high * 1.01).log10().ceil());

    let [caption, x_name, y_name] = panel.words();
    let mut chart = ChartBuilder::on(area)
        .caption(caption, (FONT, 18))
        .margin(8)
        .margin_right(24)
        .x_label_area_size(42)
        .y_label_area_size(68)
        .build_cartesian_2d((left..right).log_scale().base(2.0), decades.log_scale())?;
    chart
        .configure_mesh()
        .x_desc(x_name)
        .y_desc(y_name)
        .x_labels(8)
        .x_label_formatter(&|&x| panel.x_label(x))
        .y_label_formatter(&|&y| crate::report::rounded(y).to_string())
        .label_style((FONT, 14))
        .bold_line_style(BLACK.mix(0.12))
        .light_line_style(BLACK.mix(0.04))
        .draw()?;

    for ((label, points), colour) in curves.iter().zip(COLOURS.into_iter().cycle()) {
        let (line, points) = (colour.stroke_width(2), points.iter().map(point));
        chart.draw_series(
            points.clone().map(|(x, [a, _, b])| PathElement::new([(x, a), (x, b)], colour)),
        )?;
        chart
            .draw_series(
                LineSeries::new(points.map(|(x, [_, y, _])| (x, y)), line.filled()).point_size(3),
            )?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], line));
    }
    let corner = match panel {
        Panel::Latency => SeriesLabelPosition::UpperLeft,
        Panel::Bandwidth | Panel::Rate => SeriesLabelPosition::LowerRight,
    };
    chart
        .configure_series_labels()
        .position(corner)
        .label_font((FONT, 14))
        .background_style(WHITE.mix(0.85))
        .border_style(BLACK.mix(0.3))
        .draw()?;
    Ok(())
}

fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, 0.0), |(low, high), value| (low.min(value), high.max(value)))
}
