//! Reads and edits the `grains` file, which both operators and functions write.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::storage::{self, AtomicFile};
use brine_runtime::{python, text, yaml};
use brine_wire::limits;
use brine_wire::types::packed;
use brine_wire::value::{Map, Value};

/// Bytes reserved for the core grains, within the size limit on a minion's grains.
const CORE_GRAINS_RESERVE: usize = 64 << 10;

/// Reads the file. An unreadable file is an error, since targets would miss this minion without its
/// grains.
pub(super) fn read(path: &Path) -> Result<Map> {
    parse(&read_text(path)?, path)
}

/// Sets or removes one key, atomically and under a lock that holds between processes.
pub(super) fn edit<T>(
    path: &Path,
    key: &str,
    change: impl FnOnce(&mut Option<Value>) -> Result<T>,
) -> Result<T> {
    // Follow a symlink instead of replacing it.
    let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let write_error = || format!("cannot write {}", path.display());
    // Lock the directory, because the file itself gets replaced.
    let dir = lock(path.parent().with_context(write_error)?).with_context(write_error)?;
    let text = read_text(path)?;
    let mut grains = parse(&text, path)?;
    let mut value = grains.get(key).cloned();
    let outcome = change(&mut value)?;
    if value.as_ref() == grains.get(key) {
        return Ok(outcome);
    }
    let line = value.as_ref().map(|value| yaml_entry(key, value) + "\n").unwrap_or_default();
    match value {
        Some(value) => grains.insert(key.to_owned(), value),
        None => grains.remove(key),
    };
    let bytes = packed::pack(&grains);
    if bytes.len() > limits::RECORD_BYTES - CORE_GRAINS_RESERVE {
        bail!("`{key}` is too large: the limit on all of a minion's grains is 1 MiB");
    }
    packed::check(&bytes).with_context(|| format!("`{key}` cannot be a grain"))?;

    let rewritten = grains.iter().map(|(key, value)| yaml_entry(key, value) + "\n").collect();
    let text = [splice(&text, key, line), rewritten]
        .into_iter()
        .find(|text| parse(text, path).is_ok_and(|read| read == grains))
        .with_context(|| format!("`{key}` cannot be written as YAML that reads back the same"))?;
    replace(path, &text).and_then(|()| dir.sync_all()).with_context(write_error)?;
    Ok(outcome)
}

fn lock(dir: &Path) -> io::Result<File> {
    fs::create_dir_all(dir)?;
    storage::lock_dir(dir)
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = storage::read(path)?.unwrap_or_default();
    text::decode(&bytes).map_err(|why| {
        anyhow!("{} is not valid {}; save it as UTF-8", path.display(), why.encoding)
    })
}

fn parse(text: &str, path: &Path) -> Result<Map> {
    let name = path.display();
    match yaml::load(text).map_err(|why| anyhow!("{name}, {why}"))? {
        Value::Object(grains) => Ok(grains),
        Value::Null => Ok(Map::new()),
        _ => bail!("{name}: expected lines of `grain: value`"),
    }
}

/// Replaces the lines of `key` with `new`, preserving the operator's comments and layout. It relies
/// on indentation alone, so the caller must verify the result.
fn splice(text: &str, key: &str, mut new: String) -> String {
    let lines: Vec<_> = text.lines().collect();
    let mut spliced = String::new();
    for block in lines.chunk_by(|_, next| next.starts_with([' ', '-'])) {
        let block = block.join("\n") + "\n";
        let is_old = yaml::load(&block).is_ok_and(|read| read.get(key).is_some());
        spliced += &if is_old { std::mem::take(&mut new) } else { block };
    }
    spliced + &new
}

fn yaml_entry(key: &str, value: &Value) -> String {
    format!("{}: {}", yaml_scalar(key), yaml_flow(value))
}

fn yaml_flow(value: &Value) -> String {
    match value {
        Value::String(text) => yaml_scalar(text),
        Value::Array(members) => {
            format!("[{}]", Vec::from_iter(members.iter().map(yaml_flow)).join(", "))
        }
        Value::Object(entries) => {
            let entries = Vec::from_iter(entries.iter().map(|(key, value)| {
                format!("{}: {}", yaml_flow(&key.to_value()), yaml_flow(value))
            }));
            format!("{{{}}}", entries.join(", "))
        }
        Value::Number(number) if !number.is_plain() => number.to_string(),
        // YAML 1.1 parses `1e+20` as a string.
        Value::Number(_) => match python::repr(value) {
            number if number.contains('.') => number,
            number => number.replace('e', ".0e"),
        },
        Value::Null | Value::Bool(_) => value.to_string(),
    }
}

fn yaml_scalar(text: &str) -> String {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c));
    if is_word && yaml::load(text).is_ok_and(|read| read == text) {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        ' '..='~' => c.to_string(),
        _ if c.is_alphanumeric() => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

/// Atomically replaces the file, preserving its owner and mode.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    AtomicFile::remove_abandoned(path);
    let new = AtomicFile::create(path)?;
    if let Ok(old) = path.metadata() {
        fchown(new.file(), Some(old.uid()), Some(old.gid()))?;
        new.file().set_permissions(old.permissions())?;
    }
    new.file().write_all(text.as_bytes())?;
    new.commit()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use brine_wire::value::json;

    use super::*;

    fn set(path: &Path, key: &str, new: Option<Value>) -> Result<Option<Value>> {
        edit(path, key, |value| Ok(std::mem::replace(value, new)))
    }

    #[test]
    fn an_edit_keeps_comments_other_keys_and_the_mode() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("grains");
        fs::write(&path, "# ours\nroles:\n- db\n\nrack: 0x10 # hex\nold: 1").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        set(&path, "roles", Some(json!(["web", "no"]))).unwrap();
        set(&path, "old", None).unwrap();
        set(&path, "new", Some(json!({"a": 1}))).unwrap();
        let expected = "# ours\nroles: [web, \"no\"]\n\nrack: 0x10 # hex\nnew: {a: 1}\n";
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o640);
    }

    #[test]
    fn whatever_is_written_reads_back_the_same() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("grains");
        fs::write(&path, "{a: &x 1, b: *x}").unwrap();
        let value = json!([
            "007", "1:30", "null", "", " é\u{85}\u{7f}\0\n\"\\ #😀", 1e20, 1e-7, 1.0, u64::MAX, null,
            {"<<": {"on": true}}, [], {}
        ]);
        set(&path, "a", Some(value.clone())).unwrap();
        assert_eq!(json!(read(&path).unwrap()), json!({"a": value, "b": 1}));
        let error = set(&path, "c", Some("x".repeat(1 << 20).into())).unwrap_err();
        assert!(error.to_string().contains("1 MiB"));
    }

    #[test]
    fn concurrent_edits_lose_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let path = &dir.path().join("grains");
        std::thread::scope(|scope| {
            for number in 0..8 {
                scope.spawn(move || set(path, &format!("k{number}"), Some(json!(1))).unwrap());
            }
        });
        assert_eq!(read(path).unwrap().len(), 8);
    }
}
