//! The format for states: a block for each, and a summary for each minion.

use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::nested::{CYAN, GREEN, Nested, YELLOW};
use super::{Layout, lines};
use crate::python;
use crate::terminal::{neutralise, neutralise_lines, wrap};

/// The functions whose answers get this format unless another is asked for.
pub(super) const FUNCTIONS: &[&str] =
    &["state.apply", "state.highstate", "state.single", "state.sls", "state.sls_id"];

const RED: &str = "\x1b[0;31m";

/// The column at which a block's values begin, and the one at which warnings are wrapped.
const MARGIN: usize = 14;
const WIDTH: usize = 80;

crate::shown_by_name!(Detail);

crate::settings! {
    pub struct OutputSettings {
        /// How states are shown: full, terse, mixed or changes, each also with _id.
        state_output: Detail = Detail::Full,
        /// Show the states that succeeded and changed nothing.
        state_verbose: bool = true,
    }
}

/// Which states get a block, and which one line. With `_id`, a state goes by its id and not its name.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Detail {
    Full,
    Terse,
    Mixed,
    Changes,
    FullId,
    TerseId,
    MixedId,
    ChangesId,
}

pub(super) struct Highstate {
    pub(super) colour: bool,
    pub(super) settings: OutputSettings,
}

/// One state's result.
struct Row<'a> {
    id: &'a str,
    name: &'a str,
    function: String,
    result: Option<bool>,
    has_changes: bool,
    fields: &'a Value,
}

impl Layout for Highstate {
    fn document(&self, page: &mut String, value: &Value) {
        match value {
            Value::Object(answers) => {
                answers.iter().for_each(|(id, answer)| self.map_entry(page, false, id, answer));
            }
            other => self.nested().document(page, other),
        }
    }

    fn map_entry(&self, page: &mut String, _: bool, id: &str, answer: &Value) {
        let heading = format!("{}:", neutralise(id));
        if let Value::Array(errors) = answer {
            self.put(page, RED, &format!("{heading}\n    Data failed to compile:"));
            for error in errors {
                self.put(
                    page,
                    RED,
                    &format!("----------\n    {}", neutralise_lines(&python::text(error))),
                );
            }
        } else if let Some(rows) = answer.as_object().and_then(rows) {
            let has = |result| rows.iter().any(|row| row.result == result);
            let colour = [(Some(false), RED), (None, YELLOW)].into_iter().find(|it| has(it.0));
            self.put(page, colour.map_or(GREEN, |(_, colour)| colour), &heading);
            rows.iter().for_each(|row| self.state(page, row));
            self.summary(page, id, &rows);
        } else {
            self.nested().entry(page, 0, id, answer);
        }
    }

    fn list_text(&self, page: &mut String, first: bool, text: &str) {
        self.nested().list_text(page, first, text);
    }

    fn inner_entry(&self, page: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        self.nested().inner_entry(page, outer, first, key, value);
    }
}

impl Highstate {
    fn state(&self, page: &mut String, row: &Row<'_>) {
        use Detail::{Changes, ChangesId, Full, FullId, Mixed, MixedId, Terse, TerseId};

        let (colour, word) = match row.result {
            Some(false) => (RED, "Failed"),
            None => (YELLOW, "Differs"),
            Some(true) if row.has_changes => (CYAN, "Changed"),
            Some(true) => (GREEN, "Clean"),
        };
        let (detail, is_clean) = (self.settings.state_output, colour == GREEN);
        if is_clean && !self.settings.state_verbose {
            return;
        }
        let name =
            if [FullId, TerseId, MixedId, ChangesId].contains(&detail) { row.id } else { row.name };
        let gets_block = match detail {
            Full | FullId => true,
            Terse | TerseId => false,
            Mixed | MixedId => row.result == Some(false),
            Changes | ChangesId => !is_clean,
        };
        if gets_block {
            return self.block(page, row, name, colour);
        }
        self.warnings(page, row);
        let mut line = format!("  Name: {name} - Function: {} - Result: {word}", row.function);
        if let Some((started, duration)) = row.timing() {
            line += &format!(" - Started: {started} - Duration: {duration}");
        }
        self.put(page, colour, &neutralise(&line));
    }

    fn block(&self, page: &mut String, row: &Row<'_>, name: &str, colour: &str) {
        self.put(page, colour, "----------");
        let mut field = |label, text: &str| self.field(page, colour, label, text);
        field("ID", row.id);
        field("Function", &row.function);
        if name != row.id {
            field("Name", name);
        }
        field("Result", &python::repr(&row.result.into()));
        field("Comment", row.fields.get("comment").map(python::text).unwrap_or_default().trim());
        if let Some((started, duration)) = row.timing() {
            field("Started", &started);
            field("Duration", &duration);
        }
        field("Changes", "  ");
        if row.has_changes {
            self.nested().value(page, MARGIN, "", &row.fields["changes"]);
            page.truncate(page.trim_end().len());
            page.push('\n');
        }
        self.warnings(page, row);
    }

    fn warnings(&self, page: &mut String, row: &Row<'_>) {
        let Some(warnings) = row.fields["warnings"].as_array() else { return };
        let all = Vec::from_iter(warnings.iter().map(python::text)).join(" ");
        self.field(page, RED, "Warnings", &wrap(&all, WIDTH - MARGIN).join("\n"));
    }

    fn summary(&self, page: &mut String, id: &str, rows: &[Row<'_>]) {
        let count = |has: &dyn Fn(&Row<'_>) -> bool| rows.iter().filter(|row| has(row)).count();
        let [succeeded, failed, pending] =
            [Some(true), Some(false), None].map(|result| count(&|row| row.result == result));
        let warned = count(&|row| row.fields["warnings"].is_array());
        let largest = succeeded.max(failed).max(pending).max(warned);
        let width = 11 + if rows.is_empty() { 0 } else { largest.to_string().len() };
        let tally =
            |label: &str, count: usize| format!("{label}: {count:>0$}", width - label.len() - 2);

        let parts = [("unchanged", pending), ("changed", count(&|row| row.has_changes))];
        let parts =
            parts.iter().filter(|it| it.1 > 0).map(|(what, count)| format!("{what}={count}"));
        let parts = Vec::from_iter(parts).join(", ");
        let parts = if parts.is_empty() { parts } else { format!(" ({parts})") };
        let rule = "-".repeat(width);
        self.put(page, CYAN, &format!("\nSummary for {}\n{rule}", neutralise(id)));
        self.put(page, GREEN, &(tally("Succeeded", succeeded + pending) + &parts));
        self.put(page, if failed > 0 { RED } else { CYAN }, &tally("Failed", failed));
        if warned > 0 {
            self.put(page, RED, &tally("Warnings", warned));
        }
        let time =
            rows.iter().filter_map(|row| row.fields["duration"].as_f64()).fold(0.0, |a, b| a + b);
        let (time, unit) = if time > 999.0 { (time / 1000.0, "s") } else { (time, "ms") };
        self.put(page, CYAN, &format!("{rule}\nTotal states run: {:>1$}", rows.len(), width - 7));
        self.put(page, CYAN, &format!("Total run time: {time:>0$.3} {unit}", width - 5));

        let revision = rows.last().map_or(&Value::Null, |row| &row.fields["__revision__"]);
        for (label, key) in [("Pillar", "pillar"), ("Files", "files")] {
            for (remote, commit) in revision[key].as_object().into_iter().flatten() {
                let line = format!("{label} from: {} of {remote}", python::text(commit));
                self.put(page, CYAN, &neutralise(&line));
            }
        }
    }

    /// Later lines of a value keep to the margin, so that none passes for a line of the format.
    fn field(&self, page: &mut String, colour: &str, label: &str, text: &str) {
        let text = Vec::from_iter(lines(text).map(neutralise_lines));
        let text = text.join(&format!("\n{}", " ".repeat(MARGIN)));
        self.put(page, colour, &format!("{label:>0$}: {text}", MARGIN - 2));
    }

    fn put(&self, page: &mut String, colour: &str, text: &str) {
        self.nested().line(page, 0, colour, ["", text, "\n"]);
    }

    fn nested(&self) -> Nested {
        Nested { colour: self.colour }
    }
}

/// In the order in which they ran. `None` if this is not what a state run returns.
fn rows(results: &Map) -> Option<Vec<Row<'_>>> {
    let rows = results.iter().map(|(tag, fields)| {
        let (module, rest) = tag.split_once("_|-")?;
        let (rest, function) = rest.rsplit_once("_|-")?;
        let (id, name) = rest.split_once("_|-")?;
        let (result, has_changes) =
            (fields.get("result")?.as_bool(), python::is_true(&fields["changes"]));
        Some(Row {
            id,
            name,
            function: format!("{module}.{function}"),
            result,
            has_changes,
            fields,
        })
    });
    let mut rows = rows.collect::<Option<Vec<_>>>()?;
    rows.sort_by_key(|row| row.fields["__run_num__"].as_u64());
    Some(rows)
}

impl Row<'_> {
    fn timing(&self) -> Option<(String, String)> {
        let started = python::text(self.fields.get("start_time")?);
        Some((started, format!("{} ms", python::text(&self.fields["duration"]))))
    }
}
