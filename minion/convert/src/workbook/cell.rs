//! A cell's value as text, the same for both kinds of workbook.

use calamine::{Data, ExcelDateTime};
use serde::{Deserialize, Serialize};

const MILLIS_PER_DAY: f64 = 86_400_000.0;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Cell {
    pub text: String,
    pub kind: CellKind,
    pub is_merged: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CellKind {
    #[default]
    Text,
    /// A number or a boolean, whose text is JSON.
    Literal,
    /// Such as `#N/A`.
    Error,
}

impl Cell {
    pub(super) fn new(data: &Data) -> Self {
        let (text, kind) = match data {
            Data::Empty => (String::new(), CellKind::Text),
            Data::String(text) => (text.trim().to_owned(), CellKind::Text),
            Data::Int(number) => (number.to_string(), CellKind::Literal),
            Data::Float(number) if number.is_finite() => (number_text(*number), CellKind::Literal),
            Data::Float(_) => ("#NUM!".to_owned(), CellKind::Error),
            Data::Bool(flag) => (flag.to_string(), CellKind::Literal),
            Data::DateTime(time) => (time_text(time), CellKind::Text),
            Data::DateTimeIso(text) => (without_midnight(text), CellKind::Text),
            Data::DurationIso(text) => {
                (iso_duration(text).map_or_else(|| text.clone(), clock), CellKind::Text)
            }
            Data::Error(error) => (error.to_string(), CellKind::Error),
        };
        Self { text, kind, is_merged: false }
    }

    /// Makes a whole number text with leading zeros, if it has fewer digits than `width`.
    pub(super) fn pad(&mut self, width: usize) {
        let is_whole = self.text.bytes().all(|byte| byte.is_ascii_digit());
        if self.kind == CellKind::Literal && is_whole && self.text.len() < width {
            (self.text, self.kind) = (format!("{:0>width$}", self.text), CellKind::Text);
        }
    }
}

/// Rounds a fraction to the 15 digits that a spreadsheet shows, so that `=0.1+0.2` is 0.3.
fn number_text(number: f64) -> String {
    let rounded = format!("{number:.14e}").parse().unwrap_or(number);
    (if number.fract() == 0.0 { number } else { rounded }).to_string()
}

fn time_text(time: &ExcelDateTime) -> String {
    if time.is_duration() || time.as_f64() < 1.0 {
        return clock((time.as_f64() * MILLIS_PER_DAY).round() as i64);
    }
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    let seconds = (i64::from(hour) * 60 + i64::from(minute)) * 60 + i64::from(second);
    let time = clock(seconds * 1000 + i64::from(milli));
    without_midnight(&format!("{year:04}-{month:02}-{day:02}T{time}"))
}

fn without_midnight(time: &str) -> String {
    time.strip_suffix("T00:00:00").unwrap_or(time).to_owned()
}

/// `HH:MM:SS`, with any number of hours, and with milliseconds if there are some.
fn clock(millis: i64) -> String {
    let (sign, millis) = (if millis < 0 { "-" } else { "" }, millis.unsigned_abs());
    let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
    let whole = format!("{sign}{hours:02}:{minutes:02}:{seconds:02}");
    match millis % 1000 {
        0 => whole,
        fraction => format!("{whole}.{fraction:03}"),
    }
}

/// The milliseconds of a duration such as `PT13H30M00S`.
fn iso_duration(text: &str) -> Option<i64> {
    let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
    let (hours, rest) = text.strip_prefix("PT")?.split_once('H')?;
    let (minutes, seconds) = rest.strip_suffix('S')?.split_once('M')?;
    let [hours, minutes, seconds] = [hours, minutes, seconds].map(|part| part.parse::<f64>().ok());
    Some((sign * ((hours? * 60.0 + minutes?) * 60.0 + seconds?) * 1000.0).round() as i64)
}
