//! Filters that take Python's regexes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use fancy_regex::{Captures, Regex};
use minijinja::value::Tuple;
use minijinja::{State, Value};

use super::Filters;
use crate::target::python_regex;
use crate::template::Result;
use crate::template::arguments::{Argument, bind};
use crate::template::error::fault;

pub(super) const FILTERS: Filters = &[
    ("regex_escape", |_, args| {
        let mut escaped = String::new();
        for c in bind(args, ["value"])?[0].text()?.chars() {
            escaped.extend("()[]{}?*+-|^$\\.&~# \t\n\r\x0b\x0c".contains(c).then_some('\\'));
            escaped.push(c);
        }
        Ok(escaped.into())
    }),
    ("regex_match", |state, args| groups(state, args, true)),
    ("regex_replace", replace),
    ("regex_search", |state, args| groups(state, args, false)),
];

/// How many compiled regexes a thread keeps.
const KEPT: usize = 64;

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
        let regex = Rc::new(python_regex(&source).map_err(fault)?);
        if compiled.len() >= KEPT {
            compiled.clear();
        }
        compiled.insert(source, regex.clone());
        Ok(regex)
    })
}

fn gave_up<E>(_: E) -> minijinja::Error {
    fault("the regex backtracks too much; make it simpler")
}

/// The groups of the first match, or `None`. A regex without groups gives its whole match.
fn groups(state: &State<'_, '_>, args: &[Value], at_start: bool) -> Result {
    let [text, pattern, case, lines] = bind(args, ["txt", "rgx", "ignorecase", "multiline"])?;
    let found = compile(state, &pattern, [case, lines])?.captures(text.text()?).map_err(gave_up)?;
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
    let (mut replaced, mut done) = (String::new(), 0);
    for found in regex.captures_iter(text) {
        let found = found.map_err(gave_up)?;
        let Some(whole) = found.get(0) else { continue };
        replaced.push_str(&text[done..whole.start()]);
        expand(state, replacement.text()?, &found, &mut replaced)?;
        done = whole.end();
    }
    Ok((replaced + &text[done..]).into())
}

/// Writes a replacement, in which `\1` and `\g<1>` stand for a group.
fn expand(
    state: &State<'_, '_>,
    mut rest: &str,
    found: &Captures<'_, str>,
    out: &mut String,
) -> Result<()> {
    state.consume_fuel(1 + rest.len() as u64 / 64)?;
    while let Some((plain, escape)) = rest.split_once('\\') {
        out.push_str(plain);
        let digits = escape.bytes().take(2).take_while(u8::is_ascii_digit).count();
        let bracketed = escape.strip_prefix("g<").and_then(|name| name.split_once('>'));
        if let Some((number, after)) = bracketed.or((digits > 0).then(|| escape.split_at(digits))) {
            let number = number.parse().ok().filter(|&number| number < found.len());
            let number =
                number.ok_or_else(|| fault("the replacement needs the number of a group"))?;
            let group = found.get(number).map_or("", |group| group.as_str());
            state.consume_fuel(group.len() as u64 / 64)?;
            out.push_str(group);
            rest = after;
            continue;
        }
        let mut after = escape.chars();
        match after.next() {
            Some('n') => out.push('\n'),
            Some('r') => out.push('\r'),
            Some('t') => out.push('\t'),
            Some('\\') => out.push('\\'),
            Some(c) if !c.is_ascii_alphabetic() => out.extend(['\\', c]),
            _ => return Err(fault("the replacement has a bad escape")),
        }
        rest = after.as_str();
    }
    out.push_str(rest);
    Ok(())
}
