//! A rule's limits on the arguments of a call.

use brine_runtime::{arguments, python};
use brine_wire::value::Value;
use brine_wire::{Argument, Call};

use crate::patterns::WholeRegex;

/// One `{args: [...], kwargs: {...}}`. A call must have exactly these arguments.
#[derive(Debug, Clone, Default)]
pub(crate) struct ArgumentLimits {
    pub(crate) args: Vec<ValueLimit>,
    pub(crate) kwargs: Vec<(String, ValueLimit)>,
}

#[derive(Debug, Clone)]
pub(crate) enum ValueLimit {
    Any,
    /// A number or a boolean.
    Equal(Value),
    Regex(WholeRegex),
}

impl ArgumentLimits {
    pub(crate) fn admit(&self, call: &Call) -> bool {
        let is_given = |(name, limit): &(String, ValueLimit)| {
            call.kwargs.iter().any(|(given, argument)| given == name && limit.admits(argument))
        };
        // The listed names are unique, so equal lengths leave no room for a repeated keyword.
        (call.args.len(), call.kwargs.len()) == (self.args.len(), self.kwargs.len())
            && self.args.iter().zip(&call.args).all(|(limit, argument)| limit.admits(argument))
            && !call.args.iter().any(may_become_keywords)
            && self.kwargs.iter().all(is_given)
    }
}

impl ValueLimit {
    /// A function reads either the value or the text as typed, and a client supplies both.
    fn admits(&self, argument: &Argument) -> bool {
        let Argument { value, typed } = argument;
        let is_consistent = || {
            typed.as_ref().is_none_or(|typed| {
                let call = arguments::parse("", &[format!("name={typed}")]);
                call.kwargs.first().is_some_and(|(_, parsed)| parsed == argument)
            })
        };
        match self {
            Self::Any => true,
            Self::Equal(expected) => value == expected && is_consistent(),
            Self::Regex(regex) => {
                let value_matches = || regex.matches(&python::text(value));
                match typed {
                    None => value_matches(),
                    Some(typed) if regex.matches(typed) => is_consistent() || value_matches(),
                    // Salt compares with Python's `True`, however it was typed.
                    Some(_) => value.is_boolean() && is_consistent() && value_matches(),
                }
            }
        }
    }
}

/// Whether code that parses arguments again, as Salt's modules do, could take a positional argument
/// for keywords.
fn may_become_keywords(argument: &Argument) -> bool {
    let has_marker =
        |value: &Value| value.as_object().is_some_and(|it| it.contains_key("__kwarg__"));
    let mut texts = argument.value.as_str().into_iter().chain(argument.typed.as_deref());
    has_marker(&argument.value)
        || texts.any(|text| {
            let call = arguments::parse("", &[text.to_owned()]);
            !call.kwargs.is_empty() || call.args.iter().any(|it| has_marker(&it.value))
        })
}
