//! Asks programs for facts that change only when the program does. The answer is kept in the data
//! directory, so that not every process has to start it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use brine_runtime::locked::Locked;
use brine_runtime::process::which;
use brine_runtime::storage;

/// This process's copies, by key, for when the data directory cannot be written.
static ANSWERS: Mutex<Vec<(String, String)>> = Mutex::new(Vec::new());

/// The output of a program, or `None` if it is missing or fails.
pub(super) fn output(data_dir: &Path, name: &str, arguments: &[&str]) -> Option<String> {
    let program = which(name.as_ref())?;
    let it = fs::metadata(&program).ok()?;
    let key = format!("{arguments:?} {} {} {}.{}", it.ino(), it.len(), it.ctime(), it.ctime_nsec());
    if let Some((_, answer)) = ANSWERS.locked().iter().find(|(known, _)| *known == key) {
        return Some(answer.clone());
    }
    let record =
        |answer: &str| format!("{key} {:08x}\n{answer}", crc32fast::hash(answer.as_bytes()));
    let path = data_dir.join(format!("{name}.answer"));
    let stored = fs::read_to_string(&path).ok().and_then(|text| {
        let answer = text.split_once('\n')?.1;
        (record(answer) == text).then(|| answer.to_owned())
    });
    let answer = stored.or_else(|| {
        let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().ok()?;
        let answer = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
        // Without the file, the next process asks again.
        let _ = storage::replace(&path, record(&answer).as_bytes());
        Some(answer)
    })?;
    ANSWERS.locked().push((key, answer.clone()));
    Some(answer)
}
