//! Salt's output formats. No format lets returned text control the terminal.

mod highstate;
mod json;
mod large_map;
mod nested;
mod printer;
mod raw;
mod table;
#[cfg(test)]
mod tests;
mod txt;
mod yaml;
mod yaml_string;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Context;
use brine_wire::value::{Key, Map, Value};

pub use highstate::OutputSettings;
pub use large_map::LargeMap;
pub use printer::Printer;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Nested,
    Json,
    Yaml,
    Txt,
    Highstate,
    Raw,
    Table,
    Quiet,
}

impl Format {
    fn layout(self, indent: Option<i8>, colour: bool, states: OutputSettings) -> Box<dyn Layout> {
        match self {
            Self::Nested => Box::new(nested::Nested { colour }),
            Self::Json => Box::new(json::Json::new(indent)),
            Self::Yaml => Box::new(yaml::Yaml::new(indent)),
            Self::Txt => Box::new(txt::Txt),
            Self::Highstate => Box::new(highstate::Highstate { colour, settings: states }),
            Self::Raw => Box::new(raw::Raw),
            Self::Table => Box::new(table::Table::default()),
            Self::Quiet => Box::new(raw::Quiet),
        }
    }
}

// The flags of the programs that print results. (A doc comment here would become their help.)
#[derive(Debug, Clone, Default, clap::Args)]
pub struct OutputFlags {
    /// The output format [default: nested, or highstate for states]
    #[arg(long, visible_alias = "output", value_name = "FORMAT")]
    pub out: Option<Format>,
    /// Write the output to this file
    #[arg(long, alias = "output-file", value_name = "FILE")]
    pub out_file: Option<PathBuf>,
    /// Append to that file instead of replacing it
    #[arg(long, alias = "output-file-append")]
    pub out_file_append: bool,
    /// The spaces for each level of JSON or YAML; -1 prints each document on one line
    #[arg(long, alias = "output-indent", value_name = "N", allow_negative_numbers = true)]
    pub out_indent: Option<i8>,
    /// Use no colour, as when NO_COLOR is set
    #[arg(long, alias = "no-colour", overrides_with = "force_color")]
    pub no_color: bool,
    /// Use colour even when not writing to a terminal
    #[arg(long, alias = "force-colour", overrides_with = "no_color")]
    pub force_color: bool,
    /// How much of each state to show [default: the setting state_output]
    #[arg(long, alias = "state_output", value_name = "STYLE")]
    state_output: Option<highstate::Detail>,
    /// Whether to show states that succeeded and changed nothing [default: the setting state_verbose]
    #[arg(long, alias = "state_verbose", value_name = "BOOL", hide_possible_values = true, value_parser = clap::builder::BoolishValueParser::new())]
    state_verbose: Option<bool>,
}

impl OutputFlags {
    /// Opens the printer. Call this before doing the work, so that a bad `--out-file` loses no
    /// results. `function` is the minion function whose returns are printed, if any.
    pub fn open(
        &self,
        function: Option<&str>,
        settings: OutputSettings,
    ) -> anyhow::Result<Printer> {
        let colour =
            self.force_color || !self.no_color && self.out_file.is_none() && shows_colour();
        let states = OutputSettings {
            state_output: self.state_output.unwrap_or(settings.state_output),
            state_verbose: self.state_verbose.unwrap_or(settings.state_verbose),
        };
        let applies_states = function.is_some_and(|name| highstate::FUNCTIONS.contains(&name));
        let default_format = if applies_states { Format::Highstate } else { Format::Nested };
        let layout = self.out.unwrap_or(default_format).layout(self.out_indent, colour, states);
        let Some(path) = &self.out_file else {
            return Ok(Printer::new(io::stdout(), "standard output".into(), self.out, layout));
        };
        let mut options = File::options();
        options.create(true).write(true).append(self.out_file_append);
        let file = options.truncate(!self.out_file_append).open(path);
        let file = file.with_context(|| format!("cannot write to {}", path.display()))?;
        Ok(Printer::new(file, path.display().to_string(), self.out, layout))
    }
}

fn shows_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// An output format. It writes a whole document, or streams the outermost map or list entry by
/// entry. Both give the same text, apart from trailing whitespace.
trait Layout: Send {
    fn document(&self, buf: &mut String, value: &Value);

    fn map_entry(&self, buf: &mut String, first: bool, key: &str, value: &Value);

    fn list_text(&self, buf: &mut String, first: bool, text: &str);

    fn end(&self, _buf: &mut String, _brackets: Brackets, _empty: bool) {}

    /// An entry of the inner map of `{outer: {...}}`. The first also opens both maps.
    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value);

    /// Closes both maps.
    fn end_inner(&self, _buf: &mut String) {}
}

#[derive(Clone, Copy, PartialEq)]
struct Brackets {
    open: char,
    close: char,
}

impl Brackets {
    const MAP: Self = Self { open: '{', close: '}' };
    const LIST: Self = Self { open: '[', close: ']' };

    /// Writes the opening bracket or the comma before a member, in single-line output.
    fn separate(self, buf: &mut String, first: bool) {
        if first { buf.push(self.open) } else { buf.push_str(", ") }
    }

    fn end(self, buf: &mut String, empty: bool) {
        if empty {
            buf.push(self.open);
        }
        buf.push(self.close);
    }
}

/// JSON as Python writes it. A negative indent puts it on one line.
pub fn json_text(value: &Value, indent: i8) -> String {
    text(&json::Json::new(Some(indent)), value)
}

/// YAML as Salt writes it. A negative indent puts it on one line.
pub fn yaml_text(value: &Value, indent: i8) -> String {
    text(&yaml::Yaml::new(Some(indent)), value)
}

fn text(layout: &dyn Layout, value: &Value) -> String {
    let mut buf = String::new();
    layout.document(&mut buf, value);
    buf
}

fn pad(buf: &mut String, spaces: usize) {
    buf.extend(std::iter::repeat_n(" ", spaces));
}

fn sorted(entries: &Map) -> Vec<(&Key, &Value)> {
    let mut entries: Vec<_> = entries.iter().collect();
    entries.sort_unstable_by(|a, b| a.0.natural_order(b.0));
    entries
}

/// Python's `str.splitlines`.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    brine_jinja::text::lines(text).map(|(line, _)| line)
}
