//! Filters that take Python's regexes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use brine_jinja::{Argument, Arguments, Error, Result, Table, Value, spend};
use brine_matchers::WordBoundary;
use brine_matchers::python_regex::{BACKTRACK_ERROR, Regex, escape};
use fancy_regex::Captures;

pub(super) const FILTERS: Table = &[
    ("regex_escape", |arguments| Ok(escape(arguments.bind(["value"])?[0].text()?).into())),
    ("regex_match", |arguments| groups(arguments, true)),
    ("regex_replace", replace),
    ("regex_search", |arguments| groups(arguments, false)),
];

/// The number of compiled regexes cached per thread.
const CACHE_SIZE: usize = 512;

const BACKTRACK_LIMIT: usize = 1_000_000;

/// The charge to the render's budget for compiling a regex.
const COMPILING_BYTES: usize = 32 << 10;

pub(super) fn is_match(arguments: Arguments) -> Result {
    groups(arguments, true).map(|groups| (!matches!(groups, Value::None)).into())
}

fn compile(
    pattern: &Argument,
    text: &Argument,
    [ignore_case, multi_line]: [Argument; 2],
) -> Result<Rc<Regex>> {
    thread_local!(static COMPILED: RefCell<HashMap<(String, WordBoundary), Rc<Regex>>> = RefCell::default());
    let flags = [
        if ignore_case.flag(false)? { "(?i)" } else { "" },
        if multi_line.flag(false)? { "(?m)" } else { "" },
    ];
    let words = if text.text()?.is_ascii() { WordBoundary::Engine } else { WordBoundary::Python };
    let key = (flags.concat() + pattern.text()?, words);
    COMPILED.with_borrow_mut(|compiled| {
        if let Some(regex) = compiled.get(&key) {
            return Ok(regex.clone());
        }
        spend(COMPILING_BYTES)?;
        let regex = Rc::new(Regex::limited(&key.0, words, BACKTRACK_LIMIT).map_err(Error::new)?);
        if compiled.len() >= CACHE_SIZE {
            compiled.clear();
        }
        compiled.insert(key, regex.clone());
        Ok(regex)
    })
}

/// The groups of the first match, or `None`. A regex without groups gives its whole match.
fn groups(arguments: Arguments, at_start: bool) -> Result {
    let [text, pattern, case, lines] = arguments.bind(["txt", "rgx", "ignorecase", "multiline"])?;
    let regex = compile(&pattern, &text, [case, lines])?;
    let found = regex.compiled.captures(text.text()?).map_err(|_| Error::new(BACKTRACK_ERROR))?;
    let starts = |found: &Captures<'_, str>| found.get(0).is_some_and(|whole| whole.start() == 0);
    let Some(found) = found.filter(|found| !at_start || starts(found)) else {
        return Ok(Value::None);
    };
    let groups = found.iter().skip(usize::from(found.len() > 1));
    let groups = groups.map(|group| {
        group.map_or(Ok(Value::None), |it| spend(it.range().len()).map(|()| it.as_str().into()))
    });
    groups.collect::<Result<Vec<_>>>().map(Value::tuple)
}

fn replace(arguments: Arguments) -> Result {
    let [text, pattern, replacement, case, lines] =
        arguments.bind(["txt", "rgx", "val", "ignorecase", "multiline"])?;
    let (text, regex) = (text.text()?, compile(&pattern, &text, [case, lines])?);
    regex
        .replace_metered(text, replacement.text()?, 0, Error::new, |bytes| spend(64 + bytes))
        .map(Value::from)
}
