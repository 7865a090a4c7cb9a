//! Compound calls, which run several functions in one job: `a.b,c.d x,y`.
//!
//! As in Salt, such a call has the names joined by commas, and one list of arguments for each. The
//! `typed` text of a list is the same list in JSON, with each argument as it was typed.

use brine_wire::value::{Value, text};
use brine_wire::{Argument, Call};

use crate::cli::UsageError;

/// The key that marks the map of keyword arguments in a list.
const KEYWORDS: &str = "__kwarg__";

/// Divides the words of a command line among `count` functions. If the separator is given as a word
/// of its own between every two functions, it is not looked for inside the other words.
pub fn divide_words(
    words: &[String],
    count: usize,
    separator: &str,
) -> Result<Vec<Vec<String>>, UsageError> {
    let whole = Vec::from_iter(words.split(|word| word == separator).map(<[_]>::to_vec));
    if whole.len() == count {
        return Ok(whole);
    }
    let (mut groups, mut group) = (Vec::new(), Vec::new());
    for word in words {
        for (index, piece) in word.split(separator).enumerate() {
            if index > 0 {
                groups.push(std::mem::take(&mut group));
            }
            if !piece.is_empty() || word.is_empty() {
                group.push(piece.to_owned());
            }
        }
    }
    groups.push(group);
    match groups.len() {
        given if given == count => Ok(groups),
        given => Err(UsageError(format!(
            "{count} functions need {count} groups of arguments, and got {given}; put \
             `{separator}` between the groups, even between empty ones"
        ))),
    }
}

pub fn join(calls: &[Call]) -> Call {
    let list = |call: &Call| {
        let mut typed = call.clone();
        for argument in typed.args.iter_mut().chain(typed.kwargs.iter_mut().map(|(_, it)| it)) {
            argument.value = argument.typed.take().into();
        }
        Argument {
            value: call.as_list().into(),
            typed: Some(text::encode(&typed.as_list().into())),
        }
    };
    let names = Vec::from_iter(calls.iter().map(|call| call.function.as_str()));
    Call { function: names.join(","), args: calls.iter().map(list).collect(), kwargs: Vec::new() }
}

/// The calls of a compound call. `None` for any other.
pub fn split(call: &Call) -> Option<Vec<Call>> {
    let names = call.function.split(',');
    if call.args.len() < 2 || names.clone().count() != call.args.len() || !call.kwargs.is_empty() {
        return None;
    }
    names.zip(&call.args).map(|(function, list)| from_list(function, list)).collect()
}

fn from_list(function: &str, list: &Argument) -> Option<Call> {
    let texts = list.typed.as_ref().and_then(|json| text::decode(json).ok()).unwrap_or_default();
    let argument = |value: &Value, typed: &Value| Argument {
        value: value.clone(),
        typed: typed.as_str().map(str::to_owned),
    };
    let mut call = Call { function: function.into(), ..Call::default() };
    for (index, member) in list.value.as_array()?.iter().enumerate() {
        let typed = texts.as_array().and_then(|texts| texts.get(index)).unwrap_or(&Value::Null);
        match member.as_object().filter(|_| member[KEYWORDS] == true && !typed.is_string()) {
            None => call.args.push(argument(member, typed)),
            Some(keywords) => {
                for (name, value) in keywords.iter().filter(|(name, _)| name.as_str() != KEYWORDS) {
                    call.kwargs.push((name.to_string(), argument(value, &typed[name.as_str()])));
                }
            }
        }
    }
    Some(call)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arguments::parse;

    fn words(line: &str) -> Vec<String> {
        line.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn a_separator_on_its_own_protects_those_inside_words() {
        let divided = |line, count| divide_words(&words(line), count, ",").ok();
        assert_eq!(divided("a b,c", 2), Some(vec![words("a b"), words("c")]));
        assert_eq!(divided("[a,b] , c,d", 2), Some(vec![words("[a,b]"), words("c,d")]));
        assert_eq!(divided(",a,", 3), Some(vec![words(""), words("a"), words("")]));
        assert_eq!([divided("a", 2), divided("a,b,c", 2)], [None, None]);
    }

    #[test]
    fn joined_calls_keep_their_arguments_as_typed() {
        let calls = ["007 a mode=0640 name=b", "", "{\"__kwarg__\":true}"]
            .map(|line| parse("test.arg", &words(line)));
        assert_eq!(split(&join(&calls)), Some(calls.to_vec()));
        assert_eq!(split(&parse("a.b,c.d", &words("x y"))), None);
    }
}
