//! Compares text with a file in the repository that records a released format.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// One line for each [sample](crate::samples) of `T`: the label, and the MessagePack that `encode`
/// writes, as text.
pub fn lines<T: Serialize + DeserializeOwned>(
    label: &str,
    encode: fn(&T) -> Vec<u8>,
) -> Vec<String> {
    let line = |sample| {
        let value = rmpv::decode::read_value(&mut &*encode(sample)).expect("it is MessagePack");
        format!("{label}: {}", show(&value))
    };
    crate::samples().iter().map(line).collect()
}

/// Unlike `Display`, this tells binary data from an array of numbers.
fn show(value: &rmpv::Value) -> String {
    match value {
        rmpv::Value::Binary(bytes) => format!("<{} bytes>", bytes.len()),
        rmpv::Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(show)).join(", "))
        }
        rmpv::Value::Map(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{key}: {}", show(value)));
            format!("{{{}}}", Vec::from_iter(entries).join(", "))
        }
        scalar => scalar.to_string(),
    }
}

/// Fails unless the file has exactly these lines, in any order. With `BRINE_REWRITE` set, it writes
/// the file instead.
pub fn check(file: impl AsRef<Path>, lines: impl IntoIterator<Item = String>) {
    let (file, actual) = (file.as_ref(), BTreeSet::from_iter(lines));
    if std::env::var_os("BRINE_REWRITE").is_some() {
        fs::write(file, String::from_iter(actual.iter().map(|line| format!("{line}\n")))).unwrap();
    }
    let expected = BTreeSet::from_iter(fs::read_to_string(file).unwrap().lines().map(String::from));
    let removed = expected.difference(&actual).map(|line| format!("- {line}\n"));
    let added = actual.difference(&expected).map(|line| format!("+ {line}\n"));
    let changes = String::from_iter(removed.chain(added));
    assert!(
        changes.is_empty(),
        "a released format has changed. If older releases still read it, set BRINE_REWRITE=1 to \
         update {}\n{changes}",
        file.display()
    );
}
