//! Draws Brine's medians against Salt's and SQLite's as an SVG bar chart with a log scale.

use std::fmt;

use crate::report::{Baseline, MB, Pair, SECONDS};

const WIDTH: u32 = 900;
const MARGIN: u32 = 16;

/// The x position where the bars start, and the length of the axis.
const LEFT: f64 = 380.0;
const SPAN: f64 = 440.0;

const BAR: u32 = 12;
const ROW: u32 = 32;

/// The height of a panel's title and axis, and of the gap below the panel.
const HEAD: u32 = 52;
const FOOT: u32 = 12;

const BRINE: &str = "#0b62a4";

/// `Display` writes SVG. Each baseline gets one panel for times and one for sizes.
pub(crate) struct Chart<'a>(pub(crate) &'a [Pair]);

impl fmt::Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut panels = Vec::from_iter(self.0);
        let panel_of = |pair: &&Pair| (pair.baseline, pair.unit != SECONDS);
        panels.sort_by_key(panel_of);
        let panels = Vec::from_iter(panels.chunk_by(|a, b| panel_of(a) == panel_of(b)));
        let height_of = |pairs: &&[&Pair]| HEAD + ROW * pairs.len() as u32 + FOOT;
        let (mut top, height) = (32, 40 + panels.iter().map(height_of).sum::<u32>());
        writeln!(
            f,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="white"/>
<text x="{MARGIN}" y="22">Medians from one run. Shorter is better, and each line of the grid is ten times the last.</text>"##
        )?;
        for pairs in &panels {
            writeln!(f, r#"<g transform="translate(0 {top})">"#)?;
            panel(f, pairs)?;
            writeln!(f, "</g>")?;
            top += height_of(pairs);
        }
        writeln!(f, "</svg>")
    }
}

fn panel(f: &mut fmt::Formatter<'_>, pairs: &[&Pair]) -> fmt::Result {
    let Pair { baseline, unit, .. } = *pairs[0];
    let (title, axis) = if unit == SECONDS { ("Time", SECONDS) } else { ("Space", MB) };
    let colors = [BRINE, if baseline == Baseline::Salt { "#e08a1e" } else { "#8c8c8c" }];
    writeln!(
        f,
        r#"<text x="{MARGIN}" y="24" font-size="15" font-weight="bold">{title}, beside {}</text>"#,
        baseline.name()
    )?;
    for ((x, color), name) in [LEFT, LEFT + 80.0].iter().zip(colors).zip(["Brine", baseline.name()])
    {
        writeln!(f, r#"<rect x="{x}" y="14" width="{BAR}" height="{BAR}" fill="{color}"/>"#)?;
        writeln!(f, r#"<text x="{x}" dx="18" y="24">{name}</text>"#)?;
    }

    let powers = pairs.iter().flat_map(|pair| pair.medians).map(f64::log10);
    // Subtract 0.1 so that the shortest bar is still visible.
    let low = (powers.clone().fold(f64::MAX, f64::min) - 0.1).floor();
    let high = powers.fold(f64::MIN, f64::max).ceil();
    let length = |value: f64| SPAN * (value.log10() - low) / (high - low);
    let bottom = HEAD + ROW * pairs.len() as u32;
    for value in (low as i32..=high as i32).map(|power| 10_f64.powi(power)) {
        let (x, label) = (LEFT + length(value), axis.show(value));
        writeln!(f, r##"<path d="M{x:.1} {}V{bottom}" stroke="#ddd"/>"##, HEAD - 4)?;
        writeln!(
            f,
            r##"<text x="{x:.1}" y="44" text-anchor="middle" fill="#666">{label}</text>"##
        )?;
    }

    for (pair, top) in pairs.iter().zip((HEAD..).step_by(ROW as usize)) {
        let what = pair.what.replace('`', "").replace('&', "&amp;").replace('<', "&lt;");
        writeln!(
            f,
            r#"<text x="{LEFT}" dx="-10" y="{}" text-anchor="end">{what}</text>"#,
            top + 17
        )?;
        for ((value, color), y) in pair.medians.into_iter().zip(colors).zip([top, top + BAR + 1]) {
            let (width, label) = (length(value), pair.unit.show(value));
            writeln!(
                f,
                r#"<rect x="{LEFT}" y="{y}" width="{width:.1}" height="{BAR}" fill="{color}"/><text x="{:.1}" y="{y}" dy="10" font-size="11">{label}</text>"#,
                LEFT + width + 5.0
            )?;
        }
    }
    Ok(())
}
