//! Finds the wrong key that made an expression give nothing.
//!
//! In jq a missing key is null, so a typo looks like an empty inventory. The expression is run
//! again with a call before each lookup of a literal key, which notes whether the key was there.

use std::cell::RefCell;
use std::collections::BTreeSet;

use brine_runtime::spelling;
use jaq_core::load;
use jaq_core::load::parse::{BinaryOp, Def, Term};
use jaq_core::native::{self, Fun};
use jaq_core::path::{Part, Path};
use jaq_json::Val;

use super::{Data, as_text, compile, run};

/// `if` passes its input on also inside `path` and `|=`, which a native function would not.
const PASS_THROUGH: &str = "def _lookup($key; $default): if _note($key; $default) then . end;";

/// How many keys are kept as suggestions for one lookup.
const MAX_SUGGESTIONS: usize = 1000;

struct Lookup {
    key: String,
    is_found: bool,
    /// Whether every use is followed by `//` and a default.
    has_default: bool,
    /// The keys of the objects that lacked it.
    others: BTreeSet<String>,
}

thread_local! {
    static LOOKUPS: RefCell<Vec<Lookup>> = const { RefCell::new(Vec::new()) };
}

/// Describes a key that `expression` looked up and never found. A key that has a default counts
/// only if a similar one exists. So does any key if the expression failed, for then it has an error
/// of its own.
pub(super) fn find_wrong_key(expression: &str, json: &[u8], has_succeeded: bool) -> Option<String> {
    let mut body = load::parse(expression, |parser| parser.term())?;
    trace(&mut body, false);
    let mut definitions = load::parse(PASS_THROUGH, |parser| parser.defs())?;
    definitions.push(Def { name: "_traced", args: Vec::new(), body });
    let filter = compile("_traced", definitions).ok()?;
    let mut gives_null = false;
    let outcome = run(&filter, expression, json, &mut |result| match result {
        Val::Arr(members) if members.is_empty() => Ok(()),
        other => {
            gives_null = matches!(other, Val::Null);
            anyhow::bail!("it has a result")
        }
    });
    let is_about_null = gives_null || outcome.is_err_and(|why| why.to_string().contains("null"));
    LOOKUPS.take().into_iter().filter(|lookup| !lookup.is_found).find_map(|lookup| {
        let (key, others) = (&lookup.key, || lookup.others.iter().map(String::as_str));
        match spelling::nearest(key, others()) {
            Some(near) => Some(format!("there is no key {key:?}; did you mean {near:?}?")),
            None if lookup.has_default || !(has_succeeded || is_about_null) => None,
            None => Some(format!(
                "there is no key {key:?} (found {:?}); if it may be absent, give it a default with //",
                Vec::from_iter(others().take(20))
            )),
        }
    })
}

/// The native function `_note(key; has_default)`.
pub(super) fn function() -> Fun<Data> {
    native::run::<Data>(("_note", native::v(2), |mut call| {
        let has_default = matches!(call.0.pop_var(), Val::Bool(true));
        note(&call.1, &call.0.pop_var(), has_default);
        native::bome(Ok(Val::Bool(true)))
    }))
}

fn note(input: &Val, key: &Val, has_default: bool) {
    let Some(name) = as_text(key).filter(|_| !matches!(input, Val::Null)) else { return };
    LOOKUPS.with_borrow_mut(|lookups| {
        let index = lookups.iter().position(|lookup| lookup.key == name).unwrap_or_else(|| {
            let others = BTreeSet::new();
            lookups.push(Lookup { key: name.into(), is_found: false, has_default, others });
            lookups.len() - 1
        });
        let lookup = &mut lookups[index];
        lookup.has_default &= has_default;
        let Val::Obj(entries) = input else { return };
        lookup.is_found |= entries.contains_key(key);
        if !lookup.is_found && lookup.others.len() < MAX_SUGGESTIONS {
            lookup.others.extend(entries.keys().filter_map(as_text).map(str::to_owned));
        }
    });
}

/// Puts a call of `_lookup` before each lookup of a literal key.
fn trace(term: &mut Term<&str>, has_default: bool) {
    let visit = |term: &mut Term<&str>| trace(term, has_default);
    match term {
        Term::Path(start, Path(parts)) => {
            visit(start);
            let mut traced = std::mem::take(&mut **start);
            for part in std::mem::take(parts) {
                if let Part::Index(key @ Term::Str(..)) = &part.0 {
                    let flag = Term::Call(if has_default { "true" } else { "false" }, Vec::new());
                    let call = Term::Call("_lookup", vec![key.clone(), flag]);
                    traced = Term::BinOp(traced.into(), BinaryOp::Pipe(None), call.into());
                }
                traced = Term::Path(traced.into(), Path(vec![part]));
            }
            *term = traced;
        }
        // Of two alternative keys, the first may well be absent.
        Term::BinOp(_, BinaryOp::Alt, right) if matches!(**right, Term::Path(..)) => visit(right),
        Term::BinOp(left, operator, right) => {
            trace(left, has_default || matches!(operator, BinaryOp::Alt));
            visit(right);
        }
        Term::Arr(Some(inner)) | Term::Neg(inner) | Term::Label(_, inner) => visit(inner),
        Term::TryCatch(inner, _) => visit(inner),
        Term::Obj(entries) => entries.iter_mut().flat_map(|(_, value)| value).for_each(visit),
        Term::Fold(_, source, _, arguments) => {
            visit(source);
            arguments.iter_mut().for_each(visit);
        }
        Term::IfThenElse(branches, otherwise) => {
            branches.iter_mut().flat_map(|(test, then)| [test, then]).for_each(visit);
            otherwise.iter_mut().for_each(|term| visit(term));
        }
        Term::Def(definitions, rest) => {
            definitions.iter_mut().for_each(|definition| visit(&mut definition.body));
            visit(rest);
        }
        Term::Call(_, arguments) => arguments.iter_mut().for_each(visit),
        _ => {}
    }
}
