//! Parses a function's command-line arguments as Salt does.

use brine_wire::value::Value;
use brine_wire::{Argument, Call};

use crate::cli::UsageError;
use crate::yaml;

const JOB_ID_DIGITS: usize = 20;

/// Splits `words` into positional and keyword arguments, and parses each as YAML where Salt would.
/// Never fails: invalid YAML stays a string.
pub fn parse(function: &str, words: &[String]) -> Call {
    let mut call = Call { function: function.to_owned(), ..Call::default() };
    for word in words {
        let (name, argument) = match keyword(word).ok_or_else(|| positional(word)) {
            Ok(named) => named,
            // Salt parses a string a second time, so quotes do not protect `name=value`.
            Err(argument) if let Some(named) = argument.value.as_str().and_then(keyword) => named,
            Err(argument) => {
                call.args.push(argument);
                continue;
            }
        };
        match call.kwargs.iter_mut().find(|(earlier, _)| *earlier == name) {
            Some((_, earlier)) => *earlier = argument,
            None => call.kwargs.push((name, argument)),
        }
    }
    call
}

// The flags of the programs that take a function. (A doc comment here would become their help.)
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ArgumentFlags {
    /// Pass the values of these comma-separated keyword arguments as text, and not as YAML
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    no_parse: Vec<String>,
}

impl ArgumentFlags {
    /// Like [`parse`], but a list or map that is nested too deeply is an error instead of a string.
    pub fn parse(&self, function: &str, words: &[String]) -> Result<Call, UsageError> {
        let mut call = parse(function, words);
        for (word, number) in words.iter().zip(1..) {
            let (name, text) = split_keyword(word).unwrap_or(("", word));
            if self.no_parse.iter().any(|unparsed| unparsed.trim() == name)
                && let Some((_, argument)) = call.kwargs.iter_mut().find(|(it, _)| it == name)
            {
                *argument = Value::from(text).into();
            } else if text.starts_with(['[', '{'])
                && let Err(error) = yaml::load(text)
                && error.is_too_deep()
            {
                return Err(UsageError(format!("argument {number} is {}", error.problem)));
            }
        }
        Ok(call)
    }
}

fn keyword(word: &str) -> Option<(String, Argument)> {
    split_keyword(word).map(|(name, text)| (name.into(), read(text)))
}

fn split_keyword(word: &str) -> Option<(&str, &str)> {
    let (name, text) = word.split_once('=')?;
    let text = text.strip_suffix('\n').unwrap_or(text);
    let is_name = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '.' | '-'));
    (is_name && !text.starts_with('=') && !text.contains('\n')).then_some((name, text))
}

fn positional(word: &str) -> Argument {
    let argument = read(word);
    let digits = argument.value.is_integer().then(|| argument.value.to_string());
    let is_job_id = |digits: &String| digits.len() == JOB_ID_DIGITS && !digits.starts_with('-');
    digits.filter(is_job_id).map_or(argument, |job_id| Value::from(job_id).into())
}

fn read(text: &str) -> Argument {
    let value = convert(text).unwrap_or_else(|| text.into());
    Argument { typed: (!value.is_string()).then(|| text.to_owned()), value }
}

/// Parses an argument as YAML. `None` if it stays a string.
fn convert(text: &str) -> Option<Value> {
    let trimmed = text.trim();
    let grouped = trimmed.contains('_') && trimmed.chars().all(|c| c == '_' || c.is_ascii_digit());
    if grouped
        || text.contains(['\t', '\r', '\n'])
        || matches!(trimmed, "" | "---" | "...")
        || matches!(text, "|" | "!")
    {
        return None;
    }
    if text == "None" {
        return Some(Value::Null);
    }
    yaml::load(text).ok().filter(|value| match value {
        Value::String(_) | Value::Null => !text.contains('#'),
        _ if text.contains('#') => true,
        Value::Object(_) => text.starts_with('{'),
        Value::Array(_) => text.starts_with('['),
        _ => true,
    })
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn words_are_read_as_salt_reads_them() {
        let cases = include_str!("../../../../tests/conformance/arguments/cases.jsonl");
        for case in cases.lines() {
            let case: Value = serde_json::from_str(case).unwrap();
            let words: Vec<String> = brine_wire::value::from_value(case["argv"].clone()).unwrap();
            let call = parse("test.arg", &words);
            let args: Value = call.args.into_iter().map(|argument| argument.value).collect();
            let kwargs: Value = call.kwargs.into_iter().map(|(k, v)| (k, v.value)).collect();
            assert_eq!((&args, &kwargs), (&case["args"], &case["kwargs"]), "{words:?}");
        }
    }

    #[test]
    fn what_was_typed_is_kept_and_a_huge_number_loses_no_digit() {
        let huge = "123456789012345678901234567890";
        let call = parse("f", &["007".into(), huge.into()]);
        let seven = Argument { value: json!(7), typed: Some("007".into()) };
        assert_eq!(
            call.args,
            [
                seven,
                Argument { value: Value::Number(huge.parse().unwrap()), typed: Some(huge.into()) }
            ]
        );
    }
}
