//! From a rule's file and an event to reactions.
//!
//! What `{{ }}` prints goes only where a value belongs. Reactions, functions and the names and number
//! of their arguments are as the file's author wrote them.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_common::render::Guarded;
use brine_common::spelling;
use brine_common::target::{TargetKind, TargetSpec};
use brine_common::template::{Functions, Scope};
use brine_common::tree::{Tree, TreePath};
use brine_common::yaml::{self, OneOrMany};
use brine_wire::value::Value;
use brine_wire::{Argument, Call, codec};

use super::wheel::KeyChange;
use crate::runners::RUNNERS;

/// The most reactions that one file may make of one event.
const REACTIONS: usize = 1000;

const LOCAL_OPTIONS: [&str; 5] = ["tgt", "tgt_type", "args", "arg", "kwarg"];

#[derive(Debug)]
pub(crate) struct Reaction {
    pub(crate) id: String,
    pub(crate) kind: Kind,
    pub(crate) call: Call,
    /// Tells it from all others, by the rule's content and by nothing that was printed.
    pub(super) name: Vec<u8>,
}

#[derive(Debug, Clone)]
pub(crate) enum Kind {
    Local(TargetSpec),
    Runner,
    Wheel(KeyChange),
}

impl Reaction {
    /// Such as `local.state.apply`.
    pub(crate) fn function(&self) -> String {
        let kind = match self.kind {
            Kind::Local(_) => "local",
            Kind::Runner => "runner",
            Kind::Wheel(_) => "wheel",
        };
        format!("{kind}.{}", self.call.function)
    }
}

/// All that `salt[...]` offers a rule beside what any template has.
struct Logging;

impl Functions for Logging {
    fn has(&self, name: &str) -> bool {
        matches!(name.strip_prefix("log."), Some("debug" | "info" | "warning" | "error"))
    }

    fn call(&self, call: &Call) -> Result<Value> {
        ensure!(self.has(&call.function), "a reactor's rules cannot call {}", call.function);
        let words = Value::from(call.as_list());
        match call.function.as_str() {
            "log.warning" | "log.error" => tracing::warn!("a rule of the reactor says: {words}"),
            _ => tracing::debug!("a rule of the reactor says: {words}"),
        }
        Ok(true.into())
    }
}

/// The file's reactions in order, with an error in the place of each that is wrong.
pub(super) fn render(
    tree: &Arc<dyn Tree>,
    path: &TreePath,
    tag: &str,
    data: &Value,
) -> Vec<Result<Reaction>> {
    let scope = || {
        let mut scope = Scope::new(Arc::new(Logging));
        scope.set("tag", &tag.into());
        scope.set("data", data);
        scope
    };
    let all = Guarded::render(tree, path, scope).map_err(anyhow::Error::from).and_then(|file| {
        let reader = Reader { file: &file, sender: data["id"].as_str() };
        reader.reactions(path).with_context(|| path.to_string())
    });
    all.unwrap_or_else(|error| vec![Err(error)])
}

struct Reader<'a> {
    file: &'a Guarded,
    sender: Option<&'a str>,
}

type Entries<'a> = Vec<(&'a str, &'a Value)>;

impl<'a> Reader<'a> {
    fn reactions(&self, path: &TreePath) -> Result<Vec<Result<Reaction>>> {
        let declarations = match &self.file.shape {
            Value::Null => return Ok(Vec::new()),
            Value::Object(declarations) => declarations,
            other => return Err(self.expected("a map of reactions", other)),
        };
        let (mut all, mut seen) = (Vec::new(), HashMap::<_, u32>::new());
        for (id, declaration) in declarations {
            let outline = self.file.outline(id);
            let number = *seen.entry(outline.clone()).and_modify(|it| *it += 1).or_default();
            let functions = match declaration {
                Value::String(function) => Ok(vec![(function.as_str(), &Value::Null)]),
                Value::Object(_) => self.entries(declaration, "a function"),
                other => Err(self.expected("a function such as `local.test.ping`", other)),
            };
            let reaction = |(function, body)| {
                let (kind, call) = self.action(function, body)?;
                let name = codec::encode(&(self.file.digest, &outline, number, function));
                Ok(Reaction { id: self.file.text(id)?, kind, call, name })
            };
            let reactions = match functions {
                Ok(functions) => functions.into_iter().map(reaction).collect(),
                Err(error) => vec![Err(error)],
            };
            let place = || format!("{path}, reaction `{outline}`");
            all.extend(reactions.into_iter().map(|it| it.with_context(place)));
            ensure!(all.len() <= REACTIONS, "it has more than the limit of {REACTIONS} reactions");
        }
        Ok(all)
    }

    fn action(&self, name: &str, body: &'a Value) -> Result<(Kind, Call)> {
        // In the long form, the function is a member of the list.
        let word = |member: &&Value| member.is_string() && !name.contains('.');
        let (words, members): (Vec<_>, Vec<_>) = match body {
            Value::Array(members) => members.iter().partition(word),
            other => (Vec::new(), vec![other]),
        };
        let words = words.into_iter().filter_map(Value::as_str);
        let name = words.fold(name.to_owned(), |name, word| format!("{name}.{word}"));
        self.check_written(&name, "a function")?;
        let mut options = self.merge(members, "an option")?;
        // Reactions start in the order in which they are written.
        take(&mut options, "order");
        let (kind, function) = name.split_once('.').unwrap_or((&name, ""));
        ensure!(function.contains('.'), "`{name}` is no function such as `local.test.ping`");
        match kind {
            "local" | "cmd" => {
                let target = self.target(&mut options)?;
                // It is how long Salt's client waits, and nobody waits for a reaction.
                take(&mut options, "timeout");
                let call = self.call(function, &mut options)?;
                if let Some((option, _)) = options.first() {
                    let advice = spelling::advice(option, &LOCAL_OPTIONS);
                    bail!("the option `{option}` is not supported; {advice}");
                }
                Ok((Kind::Local(target), call))
            }
            "runner" | "wheel" => {
                let mut call = self.call(function, &mut options)?;
                self.add_keywords(&mut call, options)?;
                if kind == "wheel" {
                    let change = KeyChange::new(&call, self.file.has_prints(body))?;
                    return Ok((Kind::Wheel(change), call));
                }
                let is_known = RUNNERS.entries().any(|runner| runner.name == function);
                ensure!(is_known, "there is no runner `{function}`; see `brine-run -d`");
                Ok((Kind::Runner, call))
            }
            _ => bail!("`{kind}` reactions are not supported; Brine has local, runner and wheel"),
        }
    }

    fn target(&self, options: &mut Entries<'_>) -> Result<TargetSpec> {
        let kind = take(options, "tgt_type").or_else(|| take(options, "expr_form"));
        let kind = kind.map(|it| yaml::convert::<TargetKind>(&self.file.value(it)?));
        let kind = kind.transpose().context("`tgt_type`")?;
        let target = take(options, "tgt").context("`tgt` is missing")?;
        let (is_printed, target) = (self.file.has_prints(target), self.file.value(target)?);
        let OneOrMany::<String>(words) = yaml::convert(&target).context("`tgt`")?;
        if target.is_array() {
            ensure!(kind.is_none_or(|it| it == TargetKind::List), "a list needs `tgt_type: list`");
            ensure!(words.iter().all(|id| !id.contains(',')), "an id in `tgt` has a comma");
            return Ok(TargetSpec::new(TargetKind::List, words.join(",")));
        }
        let (kind, mut text) = (kind.unwrap_or_default(), words.concat());
        // A minion chooses its own id, which may look like a pattern.
        if kind == TargetKind::Glob && is_printed && self.sender == Some(&text) {
            text = text.replace('[', "[[]").replace('*', "[*]").replace('?', "[?]");
        }
        Ok(TargetSpec::new(kind, text))
    }

    fn call(&self, function: &str, options: &mut Entries<'a>) -> Result<Call> {
        let mut call = Call { function: function.to_owned(), ..Call::default() };
        let [args, arg, kwarg] = ["args", "arg", "kwarg"].map(|name| take(options, name));
        ensure!(args.and(arg.or(kwarg)).is_none(), "`args` cannot go with `arg` or `kwarg`");
        let words = match arg {
            None | Some(Value::Null) => &[][..],
            Some(Value::Array(words)) => words,
            Some(other) => return Err(self.expected("a list under `arg`", other)),
        };
        for word in words {
            match word.as_str().map(|word| self.file.keyword(word)).transpose()?.flatten() {
                Some((name, argument)) => add_keyword(&mut call, name, argument)?,
                None => call.args.push(self.file.value(word)?.into()),
            }
        }
        let keywords = args.or(kwarg).map(|keywords| self.entries(keywords, "a keyword"));
        self.add_keywords(&mut call, keywords.transpose()?.unwrap_or_default())?;
        Ok(call)
    }

    fn add_keywords(&self, call: &mut Call, keywords: Entries<'_>) -> Result<()> {
        keywords.into_iter().try_for_each(|(name, value)| {
            add_keyword(call, name.to_owned(), self.file.value(value)?.into())
        })
    }

    /// Of a map, or of a list of maps. Each key is `what`.
    fn entries(&self, part: &'a Value, what: &str) -> Result<Entries<'a>> {
        self.merge(part.as_array().map_or(vec![part], |maps| maps.iter().collect()), what)
    }

    fn merge(&self, maps: Vec<&'a Value>, what: &str) -> Result<Entries<'a>> {
        let mut all = Entries::new();
        for map in maps.into_iter().filter(|map| !map.is_null()) {
            let expected = || self.expected(&format!("{what} as `NAME: VALUE`"), map);
            for (name, value) in map.as_object().ok_or_else(expected)? {
                self.check_written(name, what)?;
                ensure!(all.iter().all(|(earlier, _)| name != earlier), "`{name}` is given twice");
                all.push((name, value));
            }
        }
        Ok(all)
    }

    fn check_written(&self, name: &str, what: &str) -> Result<()> {
        let name = (!self.file.is_written(name)).then(|| self.file.outline(name));
        name.map_or(Ok(()), |name| {
            bail!("`{name}`: the name of {what} cannot be printed; choose it with `{{% if %}}`")
        })
    }

    fn expected(&self, what: &str, found: &Value) -> anyhow::Error {
        match self.file.has_prints(found) && !found.is_array() && !found.is_object() {
            true => anyhow!("expected {what}; what `{{{{ }}}}` prints is only ever one value"),
            false => anyhow!("expected {what}"),
        }
    }
}

fn take<'a>(entries: &mut Entries<'a>, wanted: &str) -> Option<&'a Value> {
    entries.extract_if(.., |(name, _)| *name == wanted).last().map(|(_, value)| value)
}

fn add_keyword(call: &mut Call, name: String, argument: Argument) -> Result<()> {
    ensure!(call.kwargs.iter().all(|(earlier, _)| *earlier != name), "`{name}` is given twice");
    call.kwargs.push((name, argument));
    Ok(())
}
