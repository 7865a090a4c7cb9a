//! Generates the default configuration file and the reference page from the declared settings.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;
use std::num::{NonZeroU8, NonZeroU32, NonZeroUsize};

use brine_wire::value::{Map, Value};

use super::{Declared, OneOrMany, Seconds, Settings};
use crate::terminal;

/// A section of the reference page: a title, and each function with its documentation.
pub type Chapter = (&'static str, Vec<(String, String)>);

/// Formats a setting's default as YAML. The default of an option or a collection must be empty.
pub trait Shown {
    fn shown(&self) -> String;
}

/// Implements [`Shown`] for enums whose variants are written in lower case.
#[macro_export]
macro_rules! shown_by_name {
    ($($type:ty),*) => {$(
        impl $crate::config::Shown for $type {
            fn shown(&self) -> String {
                format!("{self:?}").to_lowercase()
            }
        }
    )*};
}

shown_by_name!(bool, u16, u32, u64, usize, NonZeroU8, NonZeroU32, NonZeroUsize, IpAddr);

impl Shown for String {
    fn shown(&self) -> String {
        Value::from(self.as_str()).to_string()
    }
}

impl Shown for Seconds {
    fn shown(&self) -> String {
        self.0.as_secs_f64().to_string()
    }
}

impl<T> Shown for Option<T> {
    fn shown(&self) -> String {
        assert!(self.is_none(), "a setting with a default is not optional");
        "null".into()
    }
}

impl<T> Shown for Vec<T> {
    fn shown(&self) -> String {
        assert!(self.is_empty(), "a list with a default is a OneOrMany");
        "[]".into()
    }
}

impl<T: Shown> Shown for OneOrMany<T> {
    fn shown(&self) -> String {
        format!("[{}]", Vec::from_iter(self.0.iter().map(T::shown)).join(", "))
    }
}

impl<K, V> Shown for BTreeMap<K, V> {
    fn shown(&self) -> String {
        assert!(self.is_empty(), "a map has no default");
        "{}".into()
    }
}

impl Shown for Map {
    fn shown(&self) -> String {
        Value::from(self.clone()).to_string()
    }
}

/// A configuration file with every setting commented out at its default.
pub fn default_file(settings: &Settings) -> String {
    let role = settings.role;
    let mut text = format!(
        "# The settings of brine-{role}, each with its default. Change them here, or in\n\
         # {role}.d/*.conf, and check them with: brine-{role} --check-config\n"
    );
    for Declared { name, help, default } in in_order(settings) {
        text.push('\n');
        terminal::wrap(help.trim(), 78).iter().for_each(|line| _ = writeln!(text, "# {line}"));
        let _ = writeln!(text, "#{name}: {}", default());
    }
    text
}

pub fn reference(settings: &Settings, chapters: Vec<Chapter>) -> String {
    let role = settings.role;
    let mut text = format!(
        "# Reference: the {role}\n\nWritten from the code by `brine-{role} --describe reference`.\n\n\
         ## Settings\n\n| Setting | Default | Meaning |\n| --- | --- | --- |\n"
    );
    let mut declared = in_order(settings);
    declared.sort_by_key(|setting| setting.name);
    for Declared { name, help, default } in declared {
        let _ = writeln!(text, "| `{name}` | `{}` | {} |", default(), table_cell(help));
    }
    for (title, mut functions) in chapters {
        let _ = write!(text, "\n## {title}\n\n| Name | Does | Arguments |\n| --- | --- | --- |\n");
        functions.sort();
        for (name, documentation) in functions {
            let (help, arguments) =
                documentation.split_once("\nArguments: ").unwrap_or((&documentation, ""));
            let _ =
                writeln!(text, "| `{name}` | {} | {} |", table_cell(help), table_cell(arguments));
        }
    }
    text
}

/// The settings in the order in which the code reads them, with includes, logging and directories
/// last.
fn in_order(settings: &Settings) -> Vec<Declared> {
    let mut declared = Vec::from_iter(settings.declared().values().copied());
    let is_general =
        |name: &str| name.ends_with("include") || name.ends_with("dir") || name.starts_with("log_");
    declared.sort_by_key(|setting| is_general(setting.name));
    declared
}

/// Formats a Markdown table cell, escaping `|`, and other markup outside backquotes.
fn table_cell(text: &str) -> String {
    let (mut table_cell, mut is_code) = (String::new(), false);
    for c in text.trim().chars() {
        is_code ^= c == '`';
        if c == '|' || (!is_code && "*<".contains(c)) {
            table_cell.push('\\');
        }
        table_cell.push(if c == '\n' { ' ' } else { c });
    }
    table_cell
}
