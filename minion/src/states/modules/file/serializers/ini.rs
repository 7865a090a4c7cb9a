//! The INI files of Python's `configparser`, whose keys are in lower case.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::python;
use brine_wire::value::{Map, Value};

/// The section that comes first, and that the others inherit from.
const DEFAULT: &str = "DEFAULT";

pub(super) fn write(sections: &Map, allow_no_value: bool) -> Result<String> {
    let mut sections = Vec::from_iter(sections);
    sections.sort_by_key(|(name, _)| name.as_str() != DEFAULT);
    let mut text = String::new();
    for (name, options) in sections {
        let options =
            options.as_object().with_context(|| format!("the section {name} is not a map"))?;
        ensure!(!name.contains(['\n', '\r']), "the section {name:?} would take two lines");
        if name.as_str() == DEFAULT && options.is_empty() {
            continue;
        }
        text += &format!("[{name}]\n");
        let options = options.iter().map(|(key, value)| (key.to_lowercase(), value.clone()));
        for (key, value) in Map::from_iter(options) {
            ensure!(!key.contains(['\n', '\r']), "the key {key:?} would take two lines");
            ensure!(allow_no_value || !value.is_null(), "{key} in {name} has no value");
            text += &key;
            if !value.is_null() {
                let value = python::text(&value).replace("\r\n", "\n");
                text += &format!(" = {}", value.replace(['\n', '\r'], "\n\t"));
            }
            text.push('\n');
        }
        text.push('\n');
    }
    Ok(text)
}

/// Unlike `configparser`, this keeps `DEFAULT` and `%(name)s` as they are, so that writing the
/// result loses neither.
pub(super) fn read(text: &str, allow_no_value: bool) -> Result<Map> {
    let (mut sections, mut section) = (Map::new(), None);
    // The key whose value a more deeply indented line continues, and its indentation.
    let (mut last, mut blank_lines) = (None::<(String, usize)>, 0);
    for (index, whole) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
        if line.is_empty() || line.starts_with(['#', ';']) {
            blank_lines += usize::from(line.is_empty());
            continue;
        }
        let newlines = "\n".repeat(std::mem::take(&mut blank_lines) + 1);
        let options = section.and_then(|name| sections.get_mut(name)?.as_object_mut());
        let continued = last.as_ref().filter(|(_, outer)| indent > *outer);
        let header = line.strip_prefix('[').and_then(|rest| rest.rsplit_once(']'));
        match (options, continued, header) {
            (Some(options), Some((key, _)), _) => match options.get_mut(key) {
                Some(Value::String(value)) => value.extend([&*newlines, line]),
                _ => bail!("line {} continues a key that has no value", index + 1),
            },
            (_, _, Some((name, _))) => {
                sections.entry(name).or_insert(Map::new().into());
                (section, last) = (Some(name), None);
            }
            (Some(options), ..) => {
                let pair = line.split_once(['=', ':']);
                ensure!(pair.is_some() || allow_no_value, "line {} has no `=`", index + 1);
                let key = pair.map_or(line, |it| it.0).trim_end().to_lowercase();
                options.insert(&key, pair.map(|it| it.1.trim_start()).into());
                last = Some((key, indent));
            }
            (None, ..) => bail!("line {} is in no section", index + 1),
        }
    }
    Ok(sections)
}
