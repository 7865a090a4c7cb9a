//! Counts the values that a query needs as numbers, but that are none.

use std::sync::Mutex;

use brine_index::Selection;
use brine_runtime::locked::Locked;
use brine_runtime::spelling::counted;

use super::reader::Source;
use crate::catalog::Field;
use crate::datum::{Datum, is_version};
use crate::error::Result;
use crate::plan::{NumericUse, Test};

#[derive(Default)]
struct Tally {
    has_numbers: bool,
    others: u64,
    /// The same one on every master: the least of those that start with a digit, if any does.
    example: Option<(bool, String)>,
}

impl Tally {
    fn add(&mut self, datum: &Datum<'_>, count: u64) {
        if datum.number().is_some() {
            self.has_numbers = true;
        } else if !datum.is_missing() {
            self.others += count;
            let text = datum.text();
            let is_word = !text.starts_with(|it: char| it.is_ascii_digit());
            if self.example.as_ref().is_none_or(|it| (is_word, &*text) < (it.0, &*it.1)) {
                self.example = Some((is_word, text.into_owned()));
            }
        }
    }

    fn warning(&self, subject: &str, noun: &str, usage: NumericUse) -> Option<String> {
        let example: String = self.example.as_ref()?.1.chars().take(40).collect();
        let advice = match is_version(&example) {
            true => "; versions need COLLATE deb, rpm or version",
            false => "",
        };
        let outcome = match usage {
            NumericUse::Required => "left out of sums, and neither more nor less than any number",
            NumericUse::Ordering if self.has_numbers => "ranked after the numbers",
            NumericUse::Ordering if advice.is_empty() => return None,
            NumericUse::Ordering => "ranked as text",
        };
        let verb = if self.others == 1 { "is not a number" } else { "are not numbers" };
        let count = counted(self.others, noun);
        Some(format!(
            "{count} of {subject} {verb}, such as '{}': {outcome}{advice}",
            example.escape_debug()
        ))
    }
}

/// Counts among the rows that the scan's filters leave. For a field with a numeric filter, that
/// includes the rows which such filters dropped.
pub(super) fn of_cells(source: &Source, before_numeric: &Selection) -> Result<Vec<String>> {
    let (scan, mut warnings) = (&source.scan, Vec::new());
    for (&field, &usage) in &scan.numeric_uses {
        let name = match &scan.fields[field] {
            Field::Grain { key, path: Some(path) } => format!("{key}:{path}"),
            Field::Grain { key, path: None } => key.clone(),
            _ if usage == NumericUse::Ordering => continue,
            fixed => format!("{fixed:?}").to_lowercase(),
        };
        let is_filtered = scan.filters.iter().any(|it| it.is_numeric && it.field == field);
        let mut tally = Tally::default();
        let rows = if is_filtered { before_numeric } else { &scan.rows };
        source.count(rows, field, &mut |datum, count| tally.add(&datum, count))?;
        warnings.extend(tally.warning(&format!("{}.{name}", scan.rtype), "cell", usage));
    }
    Ok(warnings)
}

/// A target finds a value in a list, so users expect `roles = 'web'` to do the same.
pub(super) fn of_containers(source: &Source) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for filter in &source.scan.filters {
        if let Test::OneOf { values, .. } = &filter.test
            && let Field::Grain { key, path } = &source.scan.fields[filter.field]
            && !values.iter().any(|it| it.starts_with(['[', '{']))
            && source.seems_to_hold_containers(filter.field)?
        {
            let name = path.as_ref().map_or(key.clone(), |path| format!("{key}:{path}"));
            warnings.push(format!(
                "{}.{name} has lists or maps, which equal no single value; look inside with \
                 'VALUE' IN (SELECT value FROM json_each(\"{name}\")), or with \"{name}:KEY\"",
                source.scan.rtype
            ));
        }
    }
    Ok(warnings)
}

/// Tallies of the expressions that are not cells. They count as the statement evaluates them.
pub(super) struct Probes(Vec<(String, NumericUse, Mutex<Tally>)>);

impl Probes {
    pub(super) fn new(probes: Vec<(String, NumericUse)>) -> Self {
        Self(probes.into_iter().map(|(label, usage)| (label, usage, Mutex::default())).collect())
    }

    pub(super) fn add(&self, probe: usize, datum: &Datum<'_>) {
        if let Some((_, _, tally)) = self.0.get(probe) {
            tally.locked().add(datum, 1);
        }
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .filter_map(|(label, usage, tally)| tally.locked().warning(label, "value", *usage))
    }
}
