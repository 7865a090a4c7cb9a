//! Filters that take Python's regexes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use fancy_regex::Captures;
use minijinja::value::Tuple;
use minijinja::{State, Value};

use super::Filters;
use crate::python_regex::{GAVE_UP, Regex, escape};
use crate::template::Result;
use crate::template::arguments::{Argument, bind};
use crate::template::error::fault;

pub(super) const FILTERS: Filters = &[
    ("regex_escape", |_, args| Ok(escape(bind(args, ["value"])?[0].text()?).into())),
    ("regex_match", |state, args| groups(state, args, true)),
    ("regex_replace", replace),
    ("regex_search", |state, args| groups(state, args, false)),
];

/// How many compiled regexes a thread keeps.
const KEPT: usize = 64;

const BACKTRACK_LIMIT: usize = 1_000_000;

/// What compiling a regex counts as.
const COMPILING_STEPS: u64 = 2000;

pub(super) fn is_match(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    groups(state, args, true).map(|groups| (!groups.is_none()).into())
}

fn compile(state: &State<'_, '_>, pattern: &Argument, flags: [Argument; 2]) -> Result<Rc<Regex>> {
    thread_local!(static COMPILED: RefCell<HashMap<String, Rc<Regex>>> = RefCell::default());
    let [ignore_case, multi_line] = flags.map(|flag| flag.flag(false));
    let flags = [if ignore_case { "(?i)" } else { "" }, if multi_line { "(?m)" } else { "" }];
    let source = flags.concat() + pattern.text()?;
    COMPILED.with_borrow_mut(|compiled| {
        if let Some(regex) = compiled.get(&source) {
            return Ok(regex.clone());
        }
        state.consume_fuel(COMPILING_STEPS)?;
        let regex = Rc::new(Regex::limited(&source, BACKTRACK_LIMIT).map_err(fault)?);
        if compiled.len() >= KEPT {
            compiled.clear();
        }
        compiled.insert(source, regex.clone());
        Ok(regex)
    })
}

/// The groups of the first match, or `None`. A regex without groups gives its whole match.
fn groups(state: &State<'_, '_>, args: &[Value], at_start: bool) -> Result {
    let [text, pattern, case, lines] = bind(args, ["txt", "rgx", "ignorecase", "multiline"])?;
    let regex = compile(state, &pattern, [case, lines])?;
    let found = regex.compiled.captures(text.text()?).map_err(|_| fault(GAVE_UP))?;
    let starts = |found: &Captures<'_, str>| found.get(0).is_some_and(|whole| whole.start() == 0);
    let Some(found) = found.filter(|found| !at_start || starts(found)) else {
        return Ok(().into());
    };
    let groups = found.iter().skip(usize::from(found.len() > 1));
    Ok(Tuple::new(groups.map(|group| group.map(|group| group.as_str()).into()).collect()).into())
}

fn replace(state: &mut State<'_, '_>, args: &[Value]) -> Result {
    let names = ["txt", "rgx", "val", "ignorecase", "multiline"];
    let [text, pattern, replacement, case, lines] = bind(args, names)?;
    let (text, regex) = (text.text()?, compile(state, &pattern, [case, lines])?);
    let spend = |bytes| state.consume_fuel(1 + bytes as u64 / 64);
    regex.replace_metered(text, replacement.text()?, 0, fault, spend).map(Value::from)
}
