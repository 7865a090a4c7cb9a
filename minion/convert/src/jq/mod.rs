//! Runs a jq expression on a sequence of JSON values.

mod lookups;

use std::io::Write;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};
use jaq_core::data::JustLut;
use jaq_core::load::parse::Def;
use jaq_core::load::{self, Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Vars};
use jaq_json::Val;
use serde::de::IgnoredAny;

use crate::{Origin, write_line};

type Data = JustLut<Val>;
type Filter = jaq_core::Filter<Data>;

/// Definitions that replace or add to jaq's.
const DEFINITIONS: &str = r#"
    def env: error("the environment cannot be read");
    def IN(source): any(source == .; .);
"#;

/// The key of the object in which Ansible wraps text that is not a template.
const ANSIBLE_UNSAFE: &str = "__ansible_unsafe";

/// Writes the records that `expression` gives. A result that is a list gives its members.
pub(crate) fn select(expression: &str, json: &[u8], out: &mut dyn Write) -> Result<()> {
    let (filter, mut count) = (compile(expression, Vec::new())?, 0);
    let outcome = run(&filter, expression, json, &mut |result| {
        let records = match &result {
            Val::Arr(members) => members.as_slice(),
            one => std::slice::from_ref(one),
        };
        for record in records {
            ensure!(
                matches!(record, Val::Obj(_)),
                "select: the expression gives {}, and a record must be an object",
                kind(record)
            );
            count += 1;
            write_line(out, &Origin::Result(count))?;
            writeln!(out, "{record}")?;
        }
        Ok(())
    });
    if count == 0
        && let Some(why) = lookups::find_wrong_key(expression, json, outcome.is_ok())
    {
        bail!("select: {why}");
    }
    outcome
}

/// Writes each result of `expression` as a line.
pub(crate) fn evaluate(expression: &str, json: &[u8], out: &mut dyn Write) -> Result<()> {
    let filter = compile(expression, Vec::new())?;
    run(&filter, expression, json, &mut |result| Ok(writeln!(out, "{result}")?))
}

fn compile<'a>(code: &'a str, extra: Vec<Def<&'a str>>) -> Result<Filter> {
    let own = load::parse(DEFINITIONS, |parser| parser.defs()).expect("the definitions are valid");
    let standard: Vec<Def<&'static str>> =
        jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs()).chain(own).collect();
    let mut definitions: Vec<Def<&'a str>> = standard;
    definitions.extend(extra);
    let arena = Arena::default();
    let modules =
        Loader::new(definitions).load(&arena, File { code, path: () }).map_err(|all| {
            let expected = all.iter().find_map(|(_, error)| match error {
                load::Error::Lex(errors) => errors.first().map(|(what, at)| (what.as_str(), *at)),
                load::Error::Parse(errors) => errors.first().map(|(what, at)| (what.as_str(), *at)),
                load::Error::Io(_) => None,
            });
            match expected {
                Some((what, "")) => anyhow!("the jq expression ends early: expected {what}"),
                Some((what, at)) => {
                    anyhow!("the jq expression is not valid: expected {what} at `{at}`")
                }
                None => anyhow!("a jq expression cannot import files"),
            }
        })?;
    let functions = jaq_core::funs::<Data>().chain(jaq_std::funs()).chain(jaq_json::funs());
    Compiler::default().with_funs(functions.chain([lookups::function()])).compile(modules).map_err(
        |all| {
            let names = all.iter().flat_map(|(_, errors)| errors).map(|(name, _)| *name);
            anyhow!(
                "the jq expression uses `{}`, which is not defined",
                Vec::from_iter(names).join("`, `")
            )
        },
    )
}

fn run(
    filter: &Filter,
    expression: &str,
    json: &[u8],
    visit: &mut dyn FnMut(Val) -> Result<()>,
) -> Result<()> {
    let has_wrappers = memchr::memmem::find(json, ANSIBLE_UNSAFE.as_bytes()).is_some();
    for document in jaq_json::read::parse_many(json) {
        let mut document = document.map_err(|error| syntax_error(json, &error))?;
        ensure!(!matches!(document, Val::Null), "the document is null");
        if has_wrappers {
            unwrap_ansible_text(&mut document);
        }
        let context = Ctx::<Data>::new(&filter.lut, Vars::new([]));
        for result in filter.id.run((context, document)) {
            visit(result.map_err(|exception| match exception.get_err() {
                Ok(error) => {
                    anyhow!("the jq expression failed: {}", redact(&error.to_string(), expression))
                }
                Err(_) => anyhow!("the jq expression halted"),
            })?)?;
        }
    }
    Ok(())
}

/// jaq gives only a byte offset, so this asks serde_json for the line.
fn syntax_error(json: &[u8], error: &jaq_json::read::Error) -> anyhow::Error {
    let mut values = serde_json::Deserializer::from_slice(json).into_iter::<IgnoredAny>();
    let why = values.find_map(Result::err).map_or_else(|| error.to_string(), |it| it.to_string());
    anyhow!("it is not valid JSON: {why}")
}

fn unwrap_ansible_text(value: &mut Val) {
    match value {
        Val::Arr(members) => Rc::make_mut(members).iter_mut().for_each(unwrap_ansible_text),
        Val::Obj(entries) => match entries.first() {
            Some((key, text)) if entries.len() == 1 && as_text(key) == Some(ANSIBLE_UNSAFE) => {
                *value = text.clone();
            }
            _ => Rc::make_mut(entries).values_mut().for_each(unwrap_ansible_text),
        },
        _ => {}
    }
}

fn as_text(value: &Val) -> Option<&str> {
    if let Val::TStr(bytes) = value { str::from_utf8(bytes).ok() } else { None }
}

fn kind(value: &Val) -> &'static str {
    match value {
        Val::Null => "null",
        Val::Bool(_) => "a boolean",
        Val::Num(_) => "a number",
        Val::BStr(_) | Val::TStr(_) => "text",
        Val::Arr(_) => "a list",
        Val::Obj(_) => "an object",
    }
}

/// Replaces the input's values in one of jaq's messages by their kinds, since they may be secrets.
/// A message that is one string was written by `error` or by a function, and is kept.
fn redact(message: &str, expression: &str) -> String {
    let unquoted = serde_json::from_str::<String>(message);
    let (mut rest, mut redacted) = (unquoted.as_deref().unwrap_or(message), String::new());
    while let Some(start) = rest.find(['"', '[', '{']) {
        redacted.push_str(&rest[..start]);
        rest = &rest[start..];
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        let len =
            if matches!(values.next(), Some(Ok(_))) { values.byte_offset() } else { rest.len() };
        redacted.push_str(match &rest[..len] {
            value if value.starts_with('[') => "a list",
            value if value.starts_with('{') => "an object",
            value if expression.contains(value.trim_matches('"')) => value,
            _ => "text",
        });
        rest = &rest[len..];
    }
    redacted + rest
}
