//! Line charts as SVG, for runs, benchmarks and the examples.

use std::ops::Range;
use std::path::Path;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::element::DashedPathElement;
use plotters::prelude::*;

use crate::atomic;
use crate::error::{Error, Result};

const WIDTH: u32 = 900;
const PLOT_HEIGHT: u32 = 500;
/// The legend lies below the plot, where it hides nothing, and grows by a row at a time.
const LEGEND_ROW: u32 = 24;
const LEGEND_MARGIN: u32 = 92;
const FONT: &str = "sans-serif";
const CAPTION_ROW: u32 = 20;
const CAPTION_COLUMNS: usize = 112;
/// The lengths of a dash and of the gap after it, for each dash but 0.
const DASHES: [(u32, u32); 3] = [(9, 6), (2, 4), (16, 4)];
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// Curves on two axes, with a legend below them.
pub struct Chart {
    /// The text above the plot.
    pub title: String,
    /// The horizontal axis.
    pub x: Axis,
    /// The vertical axis.
    pub y: Axis,
    /// The curves.
    pub curves: Vec<Curve>,
    /// Sentences below the legend, each on its own lines.
    pub caption: Vec<String>,
}

/// An axis, whose range follows from the points.
#[derive(Clone, Copy)]
pub struct Axis {
    /// The text along it.
    pub label: &'static str,
    /// Whether equal ratios take equal lengths.
    pub logarithmic: bool,
}

/// A line through some points.
#[derive(Default)]
pub struct Curve {
    /// Its name in the legend.
    pub label: String,
    /// The points, as x and y.
    pub points: Vec<(f64, f64)>,
    /// Whether each point gets a dot. A single point always does.
    pub dotted: bool,
    /// A shaded range around it, as x and the two ends in y.
    pub band: Vec<(f64, [f64; 2])>,
    /// The number of its colour. By default each curve has its own.
    pub colour: Option<usize>,
    /// The number of its dash. With 0 the line is solid and the dots are filled.
    pub dash: usize,
}

impl Chart {
    /// Points that an axis cannot show are left out.
    pub fn save(mut self, path: &Path) -> Result<()> {
        if path.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("svg")) {
            return Err(Error::file(path, "cannot hold a plot, which is SVG: end its name with .svg"));
        }
        for line in &mut self.curves {
            line.points.retain(|&(x, y)| self.x.shows(x) && self.y.shows(y));
            line.band.retain(|&(x, ends)| self.x.shows(x) && ends.iter().all(|&y| self.y.shows(y)));
        }
        self.curves.retain(|line| !line.points.is_empty());
        let mut svg = String::new();
        self.draw(&mut svg).map_err(|cause| Error::file(path, cause))?;
        atomic::replace(path, |out| out.write_all(svg.as_bytes()))
    }

    fn draw(&self, svg: &mut String) -> Result<(), Box<dyn std::error::Error>> {
        let points = || self.curves.iter().flat_map(|line| line.points.iter().copied().chain(line.outline()));
        let x = Scale::around(self.x, points().map(|point| point.0));
        let y = Scale::around(self.y, points().map(|point| point.1));
        let legend_rows = self.curves.len().div_ceil(self.legend_columns()) as u32;
        let caption: Vec<String> = self.caption.iter().flat_map(|sentence| wrapped(&printable(sentence))).collect();
        let legend_height = (legend_rows + 1) * LEGEND_ROW;
        let height = PLOT_HEIGHT + legend_height + caption.len() as u32 * CAPTION_ROW;
        let area = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        let (plot, legend) = area.split_vertically(PLOT_HEIGHT);
        let mut chart = ChartBuilder::on(&plot)
            .caption(printable(&self.title), (FONT, 22))
            .margin(16)
            .margin_right(32)
            .x_label_area_size(48)
            .y_label_area_size(76)
            .build_cartesian_2d(x, y)?;
        chart
            .configure_mesh()
            .x_desc(self.x.label)
            .y_desc(self.y.label)
            .x_label_formatter(&tick_label)
            .y_label_formatter(&tick_label)
            .label_style((FONT, 16))
            .bold_line_style(BLACK.mix(0.12))
            .max_light_lines(0)
            .draw()?;
        for (index, line) in self.curves.iter().enumerate() {
            let colour = colour(line.colour.unwrap_or(index));
            let pen = colour.stroke_width(2);
            if !line.band.is_empty() {
                chart.draw_series([Polygon::new(Vec::from_iter(line.outline()), colour.mix(0.18))])?;
                chart.draw_series(
                    line.band.iter().map(|&(x, [low, high])| PathElement::new([(x, low), (x, high)], colour)),
                )?;
            }
            let (x, y) = self.legend_place(index);
            let sample = [(x, y + 6), (x + 24, y + 6)];
            if let Some(dash) = line.dash.checked_sub(1) {
                let (length, gap) = DASHES[dash % DASHES.len()];
                chart.draw_series(DashedLineSeries::new(line.points.iter().copied(), length, gap, pen))?;
                legend.draw(&DashedPathElement::new(sample, length, gap, pen))?;
            } else {
                chart.draw_series(LineSeries::new(line.points.iter().copied(), pen))?;
                legend.draw(&PathElement::new(sample, pen))?;
            }
            if line.dotted || line.points.len() == 1 {
                let style = if line.dash == 0 { pen.filled() } else { colour.stroke_width(1) };
                chart.draw_series(line.points.iter().map(|&point| Circle::new(point, 3, style)))?;
            }
            legend.draw(&Text::new(printable(&line.label), (x + 30, y), (FONT, 16)))?;
        }
        for (row, text) in (0..).zip(caption) {
            let y = legend_height - LEGEND_ROW / 2 + row * CAPTION_ROW;
            legend.draw(&Text::new(text, (LEGEND_MARGIN as i32, y as i32), (FONT, 15)))?;
        }
        Ok(area.present()?)
    }

    /// As many as the longest label leaves room for.
    fn legend_columns(&self) -> usize {
        const CHARACTER_WIDTH: usize = 8;
        const SAMPLE_AND_GAP: usize = 48;
        let longest = self.curves.iter().map(|line| line.label.chars().count()).max().unwrap_or(0);
        ((WIDTH - LEGEND_MARGIN) as usize / (longest * CHARACTER_WIDTH + SAMPLE_AND_GAP)).max(1)
    }

    /// The top left corner of one line's entry, within the legend.
    fn legend_place(&self, index: usize) -> (i32, i32) {
        let columns = self.legend_columns();
        let x = LEGEND_MARGIN as usize + index % columns * (WIDTH - LEGEND_MARGIN) as usize / columns;
        (x as i32, (index / columns) as i32 * LEGEND_ROW as i32)
    }
}

impl Curve {
    /// The corners of its band, along the lower ends and back along the upper.
    fn outline(&self) -> impl Iterator<Item = (f64, f64)> {
        let along = |end: usize| self.band.iter().map(move |&(x, ends)| (x, ends[end]));
        along(0).chain(along(1).rev())
    }
}

/// Breaks a caption's sentence between words.
fn wrapped(sentence: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in sentence.split(' ') {
        match lines.last_mut().filter(|line| line.chars().count() + word.chars().count() < CAPTION_COLUMNS) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}

/// After the palette come its colours in a dark shade, and then hues that are a golden angle apart.
fn colour(index: usize) -> RGBAColor {
    const GOLDEN_TURN: f64 = 0.381_966;
    const DARKENED: usize = COLOURS.len() - 1;
    match index.checked_sub(COLOURS.len()) {
        None => COLOURS[index].to_rgba(),
        Some(later @ ..DARKENED) => {
            let RGBColor(red, green, blue) = COLOURS[(later + 1) % DARKENED];
            RGBColor(red / 2, green / 2, blue / 2).to_rgba()
        }
        Some(later) => HSLColor((later as f64 * GOLDEN_TURN).fract(), 0.9, 0.55).to_rgba(),
    }
}

impl Axis {
    fn shows(self, value: f64) -> bool {
        self.place(value).is_finite()
    }

    fn place(self, value: f64) -> f64 {
        if self.logarithmic { value.log10() } else { value }
    }
}

/// An axis with its ends. It stands in for plotters' own, whose logarithmic one has no ticks within a decade.
struct Scale {
    axis: Axis,
    /// As [`Axis::place`] gives them.
    ends: Range<f64>,
}

impl Scale {
    fn around(axis: Axis, values: impl Iterator<Item = f64>) -> Scale {
        let places = values.map(|value| (axis.place(value), axis.place(value)));
        let (low, high) = places.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0.0, 1.0));
        let margin = if high - low > 1e-9 * high.abs() { 0.03 * (high - low) } else { 0.1 * high.abs().max(1.0) };
        Scale { axis, ends: low - margin..high + margin }
    }
}

impl Ranged for Scale {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, &value: &f64, pixels: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.ends.clone()).map(&self.axis.place(value), pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let decades = self.ends.end - self.ends.start;
        if !self.axis.logarithmic || decades < 1.0 || hint.max_num_points() == 0 {
            return RangedCoordf64::from(self.range()).key_points(hint);
        }
        let digits: &[f64] = if decades < 4.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let powers = (self.ends.start.floor() as i32..=self.ends.end as i32).step_by(1 + decades as usize / 12);
        let ticks = powers.flat_map(|power| digits.iter().map(move |digit| digit * 10f64.powi(power)));
        ticks.filter(|tick| self.ends.contains(&tick.log10())).collect()
    }

    fn range(&self) -> Range<f64> {
        let value = |place| if self.axis.logarithmic { 10f64.powf(place) } else { place };
        value(self.ends.start)..value(self.ends.end)
    }
}

fn tick_label(&value: &f64) -> String {
    if value.abs() >= 1e8 { format!("{value:.0e}") } else { ((value * 1e6).round() / 1e6 + 0.0).to_string() }
}

/// plotters escapes markup, but XML has no way to write these characters at all.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn svg(label: &str, points: &[(f64, f64)]) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("chart.svg");
        let chart = Chart {
            title: label.into(),
            x: Axis { label: "x", logarithmic: false },
            y: Axis { label: "y", logarithmic: true },
            curves: vec![Curve { label: label.into(), points: points.to_vec(), dotted: true, ..Curve::default() }],
            caption: vec![label.into()],
        };
        chart.save(&path).unwrap();
        std::fs::read_to_string(path).unwrap()
    }

    #[test]
    fn labels_stay_text() {
        let svg = svg("<script>&\u{1}", &[(1.0, 1.0), (2.0, 3.0)]);
        assert_eq!(svg.matches("&lt;script&gt;&amp;\u{fffd}").count(), 3);
        assert!(!svg.contains("<script"));
    }

    #[test]
    fn many_lines_have_their_own_colours_and_their_own_places_in_the_legend() {
        let line = |index| Curve { label: format!("lstm-2048 in PyTorch, batch {index}"), ..Curve::default() };
        let axis = Axis { label: "", logarithmic: false };
        let chart =
            Chart { title: String::new(), x: axis, y: axis, curves: (0..32).map(line).collect(), caption: vec![] };
        let colours: HashSet<_> = (0..32).map(|index| colour(index).rgb()).collect();
        let places: HashSet<_> = (0..32).map(|index| chart.legend_place(index)).collect();
        assert_eq!((colours.len(), places.len()), (32, 32));
        assert!(places.iter().all(|&(x, y)| y >= 0 && x + 28 + 30 * 8 <= WIDTH as i32));
    }

    #[test]
    fn only_points_that_can_be_shown_are_drawn() {
        let dots = |points| svg("line", points).matches("<circle").count();
        assert_eq!(dots(&[]), 0);
        assert_eq!(dots(&[(1.0, 5.0)]), 1);
        assert_eq!(dots(&[(1.0, 5.0), (2.0, 5.0)]), 2);
        assert_eq!(dots(&[(1.0, 0.0), (2.0, f64::NAN), (3.0, f64::INFINITY), (4.0, 1e-3), (5.0, 1e200)]), 2);
    }
}
