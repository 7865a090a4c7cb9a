//! The variables in the managed section of a crontab.

use anyhow::ensure;

use super::{Crontab, Edit, MARKER, check_text, split_job};
use crate::checked_text;

checked_text!(VariableName, |text| {
    let is_name = text.starts_with(|it: char| it.is_alphabetic() || it == '_')
        && text.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it));
    ensure!(is_name, "{text:?} is not the name of a variable");
    check_text(text)
});

checked_text!(VariableValue, |text| {
    ensure!(!text.trim().contains('\n'), "expected one line");
    check_text(text)
});

impl Crontab {
    /// The line index, name and value of each variable.
    pub(super) fn variables(&self) -> impl Iterator<Item = (usize, &str, &str)> {
        let lines = self.managed();
        let lines = lines.filter(|(_, line)| !line.starts_with('#') && split_job(line).is_none());
        lines.filter_map(|(index, line)| {
            let (name, value) = line.split_once('=')?;
            Some((index, name.trim_end(), value.trim_start()))
        })
    }

    /// A new variable goes before the managed jobs, because it applies only to later lines.
    pub fn set_variable(&mut self, name: &VariableName, value: Option<&VariableValue>) -> Edit {
        // Cron rejects a line that has nothing after the `=`.
        let value = value.map(|it| it.trim()).filter(|it| !it.is_empty()).unwrap_or("\"\"");
        let line = format!("{name}={value}");
        let same_name = self.variables().filter(|(_, other, _)| *other == &**name);
        let found = Vec::from_iter(same_name.map(|(index, _, old)| (index, old == value)));
        if found.is_empty() {
            let start = self.start().unwrap_or(self.lines.len());
            if start == self.lines.len() {
                self.lines.push(MARKER.into());
            }
            let leading = self.variables().zip(start + 1..).take_while(|(it, next)| it.0 == *next);
            let index = start + 1 + leading.count();
            self.lines.insert(index, line);
            return Edit::New;
        }
        let mut edit = Edit::Present;
        for (index, _) in found.into_iter().filter(|(_, is_right)| !is_right) {
            (self.lines[index], edit) = (line.clone(), Edit::Updated);
        }
        edit
    }

    pub fn remove_variable(&mut self, name: &VariableName) -> Edit {
        let same_name = self.variables().filter(|(_, other, _)| *other == &**name);
        let indexes = Vec::from_iter(same_name.map(|(index, ..)| index));
        self.replace(&indexes, Vec::new());
        if indexes.is_empty() { Edit::Absent } else { Edit::Removed }
    }
}
