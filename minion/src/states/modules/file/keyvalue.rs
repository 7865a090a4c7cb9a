//! The `file.keyvalue` state.

use anyhow::{Result, bail, ensure};
use brine_runtime::python;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::edits::{appended, prepended};
use brine_system::filesystem::{AbsolutePath, Backup, TextFile};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::HIDDEN;
use super::edits::edit_outcome;
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct KeyValue {
    name: AbsolutePath,
    key: Option<String>,
    value: Option<Value>,
    key_values: Option<Map>,
    separator: Option<String>,
    #[serde(default)]
    append_if_not_found: bool,
    #[serde(default)]
    prepend_if_not_found: bool,
    show_changes: Option<bool>,
    #[serde(default)]
    ignore_if_missing: bool,
    #[serde(default)]
    create_if_missing: bool,
    /// How many lines each key may have. Extra lines are removed, unless this is -1.
    count: Option<i64>,
    /// Comment characters that may precede a key. Such a line is uncommented.
    uncomment: Option<String>,
    #[serde(default)]
    key_ignore_case: bool,
    #[serde(default)]
    value_ignore_case: bool,
    #[serde(default)]
    prune: bool,
}

struct Setting {
    key: String,
    value: String,
    lines_wanted: i64,
}

impl State<BlockingContext> for KeyValue {
    const NAME: &str = "file.keyvalue";
    const HELP: &str = "Sets the values of keys in a file that has one on each line.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredOnly(&["search_only"]);

    fn check(&self) -> Result<()> {
        ensure!(!self.separator().is_empty(), "`separator` is empty");
        for Setting { key, value, .. } in self.settings()? {
            ensure!(
                ![&key, &value].iter().any(|it| it.contains('\n')),
                "{key:?} would take two lines"
            );
        }
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let file = TextFile::open_or_new(context.host, &self.name)?;
        if !file.exists() && !self.create_if_missing {
            ensure!(self.ignore_if_missing, "{} does not exist", self.name);
            return Ok(Outcome::unchanged(format!("File {} is not present", self.name)));
        }
        let mut settings = self.settings()?;
        let lines = file.text().split_inclusive('\n');
        let mut text =
            String::from_iter(lines.filter_map(|line| self.rewrite_line(line, &mut settings)));

        let missing = settings.iter().filter(|setting| setting.lines_wanted > 0);
        let mut missing =
            Vec::from_iter(missing.map(|it| [&it.key, self.separator(), &it.value].concat()));
        if self.append_if_not_found || !file.exists() {
            text = appended(&text, &missing);
        } else if self.prepend_if_not_found {
            missing.reverse();
            text = prepended(&text, &missing);
        }
        let diff = file.save(&text, &Backup::NONE, context.test)?;
        let diff =
            diff.map(|diff| json!(if self.show_changes == Some(false) { HIDDEN } else { &diff }));
        Ok(edit_outcome(&self.name, diff, context))
    }
}

impl KeyValue {
    fn separator(&self) -> &str {
        self.separator.as_deref().unwrap_or("=")
    }

    fn settings(&self) -> Result<Vec<Setting>> {
        let setting = |(key, value): (&str, &Value)| Setting {
            key: key.into(),
            value: python::text(value).trim_end_matches('\n').into(),
            lines_wanted: self.count.unwrap_or(1),
        };
        match (&self.key, &self.value, &self.key_values) {
            (Some(key), Some(value), None) => Ok(vec![setting((key, value))]),
            (None, None, Some(all)) if !all.is_empty() => {
                Ok(all.iter().map(|(key, value)| setting((key, value))).collect())
            }
            _ => bail!("give either `key` and `value`, or `key_values`"),
        }
    }

    /// Returns the new text of a line, or `None` to remove it.
    fn rewrite_line(&self, line: &str, settings: &mut [Setting]) -> Option<String> {
        let fold =
            |text: &str, ignores_case| if ignores_case { text.to_lowercase() } else { text.into() };
        let bare = match &self.uncomment {
            Some(prefix_chars) => line.trim_start_matches(|c| prefix_chars.contains(c)),
            None => line.trim_start(),
        };
        let is_key = |key: &str, text: &str| {
            fold(key, self.key_ignore_case) == fold(text, self.key_ignore_case)
        };
        let found = bare.split_once(self.separator()).and_then(|(key, value)| {
            Some((key, value, settings.iter_mut().find(|setting| is_key(&setting.key, key))?))
        });
        let Some((key, value, setting)) = found else { return (!self.prune).then(|| line.into()) };

        let wanted = setting.lines_wanted;
        setting.lines_wanted -= i64::from(wanted > 0);
        let [old, new] = [value, &setting.value].map(|it| fold(it.trim(), self.value_ignore_case));
        let is_comment = bare.len() < line.len();
        match (is_comment, wanted) {
            (true, ..=0) => Some(line.into()),
            (false, 0) => None,
            (false, _) if old == new => Some(line.into()),
            _ => Some([key, self.separator(), &setting.value, "\n"].concat()),
        }
    }
}
