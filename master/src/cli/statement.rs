//! Passes an SQL statement on the command line to the master as it was typed.

use std::ffi::OsString;

use brine_runtime::arguments::ArgumentFlags;
use brine_runtime::cli::UsageError;
use brine_wire::Call;
use brine_wire::value::Value;

const QUERY_RUNNER: &str = "resource.query";
const QUERY_TARGET: &str = "tgt_type=query";

/// The program's command line. A statement that starts with a `--` comment gets a space before it,
/// so that it is not taken for a flag.
pub(super) fn command_line() -> Vec<OsString> {
    let mut words = Vec::from_iter(std::env::args_os());
    let is_comment = |word: &str| word.starts_with("--") && word.contains('\n');
    let announces = |word: &str| [QUERY_RUNNER, "-Q", "--query"].contains(&word);
    if let Some(at) = words.iter().position(|word| word.to_str().is_some_and(announces))
        && let Some(statement) =
            words.get_mut(at + 1).filter(|it| it.to_str().is_some_and(is_comment))
    {
        *statement = format!(" {}", statement.to_string_lossy()).into();
    }
    words
}

/// Parses a runner's arguments. Its statement, if it takes one, is not read as YAML.
pub(super) fn runner_call(
    flags: &ArgumentFlags,
    function: &str,
    words: &[String],
) -> Result<Call, UsageError> {
    let name = match function {
        QUERY_RUNNER => "sql",
        _ if words.iter().any(|word| word == QUERY_TARGET) => "tgt",
        _ => return flags.parse(function, words),
    };
    let named = words
        .iter()
        .enumerate()
        .find_map(|(at, word)| Some((at, word.strip_prefix(name)?.strip_prefix('=')?)));
    let is_keyword = |word: &String| {
        word.split_once('=')
            .is_some_and(|(name, _)| name.chars().all(|c| c.is_alphanumeric() || c == '_'))
    };
    let first_positional = words.iter().position(|word| !is_keyword(word));
    let Some((at, statement)) = named.or(first_positional.map(|at| (at, words[at].as_str())))
    else {
        return flags.parse(function, words);
    };
    let mut call = flags.parse(function, &[&words[..at], &words[at + 1..]].concat())?;
    match named {
        Some(_) => call.kwargs.push((name.to_owned(), Value::from(statement).into())),
        None => call.args.insert(0, Value::from(statement).into()),
    }
    Ok(call)
}
