//! The `highstate` output format: a block per state, and a summary per minion.

use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::nested::{CYAN, GREEN, Nested, YELLOW};
use super::{Layout, lines};
use crate::python;
use crate::terminal::{sanitize, sanitize_lines, wrap};

/// The functions whose returns use this format by default.
pub(super) const FUNCTIONS: &[&str] = &[
    "state.apply",
    "state.highstate",
    "state.single",
    "state.sls",
    "state.sls_id",
    "state.template",
    "state.template_str",
    "state.test",
    "state.high",
    "state.top",
];

const RED: &str = "\x1b[0;31m";

/// The column at which a block's values begin, and the column at which warnings wrap.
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

/// Which states are shown as a block, and which as one line. With `_id`, a state is labelled by its
/// id instead of its name.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Detail {
    // Salt shows everything for these names too.
    #[serde(alias = "highstate", alias = "filter")]
    #[value(aliases = ["highstate", "filter"])]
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

struct StateResult<'a> {
    id: &'a str,
    name: &'a str,
    function: String,
    result: Option<bool>,
    has_changes: bool,
    fields: &'a Value,
}

impl Layout for Highstate {
    fn document(&self, buf: &mut String, value: &Value) {
        match value {
            Value::Object(answers) => {
                answers.iter().for_each(|(id, answer)| self.map_entry(buf, false, id, answer));
            }
            other => self.nested().document(buf, other),
        }
    }

    fn map_entry(&self, buf: &mut String, _: bool, id: &str, answer: &Value) {
        let heading = format!("{}:", sanitize(id));
        if let Value::Array(errors) = answer {
            self.put(buf, RED, &format!("{heading}\n    Data failed to compile:"));
            for error in errors {
                self.put(
                    buf,
                    RED,
                    &format!("----------\n    {}", sanitize_lines(&python::text(error))),
                );
            }
        } else if let Some(rows) = answer.as_object().and_then(rows) {
            let has = |result| rows.iter().any(|row| row.result == result);
            let colour = [(Some(false), RED), (None, YELLOW)].into_iter().find(|it| has(it.0));
            self.put(buf, colour.map_or(GREEN, |(_, colour)| colour), &heading);
            rows.iter().for_each(|row| self.state(buf, row));
            self.summary(buf, id, &rows);
        } else {
            self.nested().entry(buf, 0, id, answer);
        }
    }

    fn list_text(&self, buf: &mut String, first: bool, text: &str) {
        self.nested().list_text(buf, first, text);
    }

    fn inner_entry(&self, buf: &mut String, outer: &str, first: bool, key: &str, value: &Value) {
        self.nested().inner_entry(buf, outer, first, key, value);
    }
}

impl Highstate {
    fn state(&self, buf: &mut String, row: &StateResult<'_>) {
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
            return self.block(buf, row, name, colour);
        }
        self.warnings(buf, row);
        let mut line = format!("  Name: {name} - Function: {} - Result: {word}", row.function);
        if let Some((started, duration)) = row.timing() {
            line += &format!(" - Started: {started} - Duration: {duration}");
        }
        self.put(buf, colour, &sanitize(&line));
    }

    fn block(&self, buf: &mut String, row: &StateResult<'_>, name: &str, colour: &str) {
        self.put(buf, colour, "----------");
        let mut field = |label, text: &str| self.field(buf, colour, label, text);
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
        let changes = &row.fields["changes"];
        if changes["out"] == "highstate" && changes["ret"].is_object() {
            // An orchestration's step has the state runs of its targets.
            self.state_runs(buf, MARGIN, &changes["ret"]);
        } else if row.has_changes && row.function == "salt.rollout" {
            self.rollout_changes(buf, changes);
        } else if row.has_changes {
            self.plain_changes(buf, changes);
        }
        self.warnings(buf, row);
    }

    fn plain_changes(&self, buf: &mut String, changes: &Value) {
        self.nested().value(buf, MARGIN, "", changes);
        buf.truncate(buf.trim_end().len());
        buf.push('\n');
    }

    fn state_runs(&self, buf: &mut String, indent: usize, by_target: &Value) {
        let mut runs = String::new();
        self.document(&mut runs, by_target);
        for line in runs.lines() {
            buf.push_str(format!("{}{line}", " ".repeat(indent)).trim_end());
            buf.push('\n');
        }
    }

    /// Shows the returns of the change and of the rollback last, if they are state runs.
    fn rollout_changes(&self, buf: &mut String, changes: &Value) {
        let is_run = |it: &Value| it.as_object().and_then(rows).is_some_and(|it| !it.is_empty());
        let has_runs =
            |key: &&str| changes[*key].as_object().is_some_and(|it| it.values().any(is_run));
        let keys = Vec::from_iter(["ret", "rollback"].into_iter().filter(has_runs));
        let mut others = changes.as_object().cloned().unwrap_or_default();
        others.retain(|key, _| !keys.contains(&key.as_str()));
        self.plain_changes(buf, &Value::from(others));
        for key in keys {
            self.put(buf, CYAN, &format!("{}{key}:", " ".repeat(MARGIN)));
            self.state_runs(buf, MARGIN + 4, &changes[key]);
        }
    }

    fn warnings(&self, buf: &mut String, row: &StateResult<'_>) {
        let Some(warnings) = row.fields["warnings"].as_array() else { return };
        let all = Vec::from_iter(warnings.iter().map(python::text)).join(" ");
        self.field(buf, RED, "Warnings", &wrap(&all, WIDTH - MARGIN).join("\n"));
    }

    fn summary(&self, buf: &mut String, id: &str, rows: &[StateResult<'_>]) {
        let count =
            |has: &dyn Fn(&StateResult<'_>) -> bool| rows.iter().filter(|row| has(row)).count();
        let [succeeded, failed, pending] =
            [Some(true), Some(false), None].map(|result| count(&|row| row.result == result));
        let warned = count(&|row| row.fields["warnings"].is_array());
        let largest = succeeded.max(failed).max(pending).max(warned);
        let width = 11 + if rows.is_empty() { 0 } else { largest.to_string().len() };
        let count_line =
            |label: &str, count: usize| format!("{label}: {count:>0$}", width - label.len() - 2);

        let parts = [("unchanged", pending), ("changed", count(&|row| row.has_changes))];
        let parts =
            parts.iter().filter(|it| it.1 > 0).map(|(what, count)| format!("{what}={count}"));
        let parts = Vec::from_iter(parts).join(", ");
        let parts = if parts.is_empty() { parts } else { format!(" ({parts})") };
        let rule = "-".repeat(width);
        self.put(buf, CYAN, &format!("\nSummary for {}\n{rule}", sanitize(id)));
        self.put(buf, GREEN, &(count_line("Succeeded", succeeded + pending) + &parts));
        self.put(buf, if failed > 0 { RED } else { CYAN }, &count_line("Failed", failed));
        if warned > 0 {
            self.put(buf, RED, &count_line("Warnings", warned));
        }
        let time =
            rows.iter().filter_map(|row| row.fields["duration"].as_f64()).fold(0.0, |a, b| a + b);
        let (time, unit) = if time > 999.0 { (time / 1000.0, "s") } else { (time, "ms") };
        self.put(buf, CYAN, &format!("{rule}\nTotal states run: {:>1$}", rows.len(), width - 7));
        self.put(buf, CYAN, &format!("Total run time: {time:>0$.3} {unit}", width - 5));

        let revision = rows.last().map_or(&Value::Null, |row| &row.fields["__revision__"]);
        for (label, key) in [("Pillar", "pillar"), ("Files", "files")] {
            for (remote, commit) in revision[key].as_object().into_iter().flatten() {
                let line = format!("{label} from: {} of {remote}", python::text(commit));
                self.put(buf, CYAN, &sanitize(&line));
            }
        }
    }

    /// Indents a value's later lines to the margin, so that none can forge a line of the format.
    fn field(&self, buf: &mut String, colour: &str, label: &str, text: &str) {
        let text = Vec::from_iter(lines(text).map(sanitize_lines));
        let text = text.join(&format!("\n{}", " ".repeat(MARGIN)));
        self.put(buf, colour, &format!("{label:>0$}: {text}", MARGIN - 2));
    }

    fn put(&self, buf: &mut String, colour: &str, text: &str) {
        self.nested().line(buf, 0, colour, ["", text, "\n"]);
    }

    fn nested(&self) -> Nested {
        Nested { colour: self.colour }
    }
}

/// The state results in run order. `None` if `results` is not the return of a state run.
fn rows(results: &Map) -> Option<Vec<StateResult<'_>>> {
    let rows = results.iter().map(|(tag, fields)| {
        let (module, rest) = tag.split_once("_|-")?;
        let (rest, function) = rest.rsplit_once("_|-")?;
        let (id, name) = rest.split_once("_|-")?;
        let (result, has_changes) =
            (fields.get("result")?.as_bool(), python::is_true(&fields["changes"]));
        Some(StateResult {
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

impl StateResult<'_> {
    fn timing(&self) -> Option<(String, String)> {
        let started = python::text(self.fields.get("start_time")?);
        Some((started, format!("{} ms", python::text(&self.fields["duration"]))))
    }
}
