//! Renders a rule's file for an event, and parses the result into reactions.
//!
//! The output of `{{ }}` can only ever become a value. Reactions, function names, and the names and
//! number of arguments are exactly as the file's author wrote them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::spelling;
use brine_runtime::yaml::{self, OneOrMany};
use brine_sls::render::Guarded;
use brine_sls::template::{Functions, Scope};
use brine_sls::tree::{Tree, TreePath};
use brine_wire::value::Value;
use brine_wire::{Argument, Call, codec};

use super::{RunnerExists, statement};
use crate::automation::wheel::WheelCall;
use crate::jobs::BatchSize;

/// The limit on the reactions that one file may produce for one event.
const MAX_REACTIONS: usize = 1000;

const LOCAL_OPTIONS: [&str; 8] =
    ["tgt", "tgt_type", "args", "arg", "kwarg", "batch", "batch_wait", "failhard"];

#[derive(Debug)]
pub(crate) struct Reaction {
    pub(crate) id: String,
    pub(crate) kind: ReactionKind,
    pub(crate) call: Call,
    /// A unique name, derived from the rule's source and never from interpolated values.
    pub(super) name: Vec<u8>,
}

#[derive(Debug, Clone)]
pub(crate) enum ReactionKind {
    Local(TargetSpec),
    /// Only one member starts it, since each member's job would have a batch of its own.
    Batch(TargetSpec, Batch),
    Runner,
    Wheel(WheelCall),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Batch {
    pub(super) size: BatchSize,
    pub(super) wait: Duration,
    pub(super) failhard: bool,
}

impl Reaction {
    /// The full function name, such as `local.state.apply`.
    pub(crate) fn function(&self) -> String {
        let kind = match self.kind {
            ReactionKind::Local(_) | ReactionKind::Batch(..) => "local",
            ReactionKind::Runner => "runner",
            ReactionKind::Wheel(_) => "wheel",
        };
        format!("{kind}.{}", self.call.function)
    }
}

/// The `log.*` functions, which are all that `salt[...]` offers a rule beyond what any template
/// has.
struct LogFunctions;

impl Functions for LogFunctions {
    fn has(&self, name: &str) -> bool {
        matches!(name.strip_prefix("log."), Some("debug" | "info" | "warning" | "error"))
    }

    fn call(&self, call: &Call) -> Result<Value> {
        ensure!(self.has(&call.function), "a reactor's rules cannot call {}", call.function);
        let words = Value::from(call.as_list());
        match call.function.as_str() {
            "log.warning" | "log.error" => tracing::warn!("a reactor rule logged: {words}"),
            _ => tracing::debug!("a reactor rule logged: {words}"),
        }
        Ok(true.into())
    }
}

/// Returns the file's reactions in order, with an error in place of each invalid one.
pub(super) fn render(
    tree: &Arc<dyn Tree>,
    path: &TreePath,
    tag: &str,
    data: &Value,
    runner_exists: RunnerExists,
) -> Vec<Result<Reaction>> {
    let scope = || {
        let mut scope = Scope::new(Arc::new(LogFunctions));
        scope.set("tag", &tag.into());
        scope.set("data", data);
        scope
    };
    let all = Guarded::render(tree, path, scope).map_err(anyhow::Error::from).and_then(|file| {
        let parser = ReactionParser { file: &file, sender: data["id"].as_str(), runner_exists };
        parser.reactions(path).with_context(|| path.to_string())
    });
    all.unwrap_or_else(|error| vec![Err(error)])
}

struct ReactionParser<'a> {
    file: &'a Guarded,
    sender: Option<&'a str>,
    runner_exists: RunnerExists,
}

type Entries<'a> = Vec<(&'a str, &'a Value)>;

impl<'a> ReactionParser<'a> {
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
            let location = || format!("{path}, reaction `{outline}`");
            all.extend(reactions.into_iter().map(|it| it.with_context(location)));
            ensure!(
                all.len() <= MAX_REACTIONS,
                "it has more than the limit of {MAX_REACTIONS} reactions"
            );
        }
        Ok(all)
    }

    fn action(&self, name: &str, body: &'a Value) -> Result<(ReactionKind, Call)> {
        // In the long form, the function name is an item of the list.
        let word = |member: &&Value| member.is_string() && !name.contains('.');
        let (words, members): (Vec<_>, Vec<_>) = match body {
            Value::Array(members) => members.iter().partition(word),
            other => (Vec::new(), vec![other]),
        };
        let words = words.into_iter().filter_map(Value::as_str);
        let name = words.fold(name.to_owned(), |name, word| format!("{name}.{word}"));
        self.check_literal(&name, "a function")?;
        let mut options = self.merge(members, "an option")?;
        // Ignore `order`: reactions start in the order in which they are written.
        take(&mut options, "order");
        let (kind, function) = name.split_once('.').unwrap_or((&name, ""));
        ensure!(function.contains('.'), "`{name}` is not a function such as `local.test.ping`");
        match kind {
            "local" | "cmd" => {
                let target = self.target(&mut options)?;
                // Ignore `timeout`: it is how long Salt's client waits, and no client waits for a
                // reaction.
                take(&mut options, "timeout");
                let batch = self.batch(&mut options)?;
                let call = self.call(function, &mut options, None)?;
                if let Some((option, _)) = options.first() {
                    let advice = spelling::suggestion(option, &LOCAL_OPTIONS);
                    bail!("the option `{option}` is not supported; {advice}");
                }
                match batch {
                    Some(batch) => Ok((ReactionKind::Batch(target, batch), call)),
                    None => Ok((ReactionKind::Local(target), call)),
                }
            }
            "runner" | "wheel" => {
                let sql = statement::parameter(function, body);
                let mut call = self.call(function, &mut options, sql)?;
                self.add_keywords(&mut call, options, sql)?;
                if kind == "wheel" {
                    let is_exact = self.file.has_prints(body);
                    let wheel = WheelCall { is_exact, ..WheelCall::new(call.clone()) };
                    wheel.parse()?;
                    return Ok((ReactionKind::Wheel(wheel), call));
                }
                let is_known = (self.runner_exists)(function);
                ensure!(
                    is_known,
                    "there is no runner `{function}`; see `brine-run -d`. A custom one needs `runner_python: true`"
                );
                Ok((ReactionKind::Runner, call))
            }
            _ => bail!("`{kind}` reactions are not supported; Brine has local, runner and wheel"),
        }
    }

    fn batch(&self, options: &mut Entries<'_>) -> Result<Option<Batch>> {
        let mut option = |name: &str| take(options, name).map(|it| self.file.value(it)).transpose();
        let (size, wait, failhard) = (option("batch")?, option("batch_wait")?, option("failhard")?);
        let Some(size) = size else {
            ensure!(wait.or(failhard).is_none(), "`batch_wait` and `failhard` need `batch`");
            return Ok(None);
        };
        let size: String = yaml::convert(&size).context("`batch`")?;
        let size = size.parse::<BatchSize>().map_err(|why| anyhow!("`batch`: {why}"))?;
        let wait = wait.map(|it| yaml::convert::<u32>(&it)).transpose().context("`batch_wait`")?;
        let failhard = failhard.map(|it| yaml::convert::<bool>(&it)).transpose();
        let failhard = failhard.context("`failhard`")?.unwrap_or(false);
        Ok(Some(Batch { size, wait: Duration::from_secs(wait.unwrap_or(0).into()), failhard }))
    }

    fn target(&self, options: &mut Entries<'_>) -> Result<TargetSpec> {
        let kind = take(options, "tgt_type").or_else(|| take(options, "expr_form"));
        let kind = kind.map(|it| yaml::convert::<TargetKind>(&self.file.value(it)?));
        let kind = kind.transpose().context("`tgt_type`")?;
        let target = take(options, "tgt").context("`tgt` is missing")?;
        let is_interpolated = self.file.has_prints(target);
        let target = self.value(target, kind == Some(TargetKind::Query))?;
        let OneOrMany::<String>(words) = yaml::convert(&target).context("`tgt`")?;
        if target.is_array() {
            ensure!(kind.is_none_or(|it| it == TargetKind::List), "a list needs `tgt_type: list`");
            ensure!(words.iter().all(|id| !id.contains(',')), "an id in `tgt` has a comma");
            return Ok(TargetSpec::new(TargetKind::List, words.join(",")));
        }
        let (kind, mut text) = (kind.unwrap_or_default(), words.concat());
        // Escape the sender's id: a minion chooses its own, and it may look like a glob.
        if kind == TargetKind::Glob && is_interpolated && self.sender == Some(&text) {
            text = text.replace('[', "[[]").replace('*', "[*]").replace('?', "[?]");
        }
        Ok(TargetSpec::new(kind, text))
    }

    /// `sql` names the function's first parameter, if that is an SQL statement.
    fn call(&self, function: &str, options: &mut Entries<'a>, sql: Option<&str>) -> Result<Call> {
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
                Some((name, _)) if sql == Some(&*name) && self.file.has_prints(word) => {
                    let text = word.as_str().and_then(|word| word.split_once('='));
                    let text = Value::from(text.map_or("", |(_, text)| text));
                    add_keyword(&mut call, name, self.value(&text, true)?.into())?;
                }
                Some((name, argument)) => add_keyword(&mut call, name, argument)?,
                None => {
                    let is_sql = sql.is_some() && call.args.is_empty();
                    call.args.push(self.value(word, is_sql)?.into());
                }
            }
        }
        let keywords = args.or(kwarg).map(|keywords| self.entries(keywords, "a keyword"));
        self.add_keywords(&mut call, keywords.transpose()?.unwrap_or_default(), sql)?;
        Ok(call)
    }

    fn add_keywords(
        &self,
        call: &mut Call,
        keywords: Entries<'_>,
        sql: Option<&str>,
    ) -> Result<()> {
        keywords.into_iter().try_for_each(|(name, value)| {
            add_keyword(call, name.to_owned(), self.value(value, sql == Some(name))?.into())
        })
    }

    fn value(&self, part: &Value, is_sql: bool) -> Result<Value> {
        if is_sql { statement::fill(self.file, part) } else { self.file.value(part) }
    }

    /// The entries of a map, or of a list of maps. `what` describes a key, for error messages.
    fn entries(&self, part: &'a Value, what: &str) -> Result<Entries<'a>> {
        self.merge(part.as_array().map_or(vec![part], |maps| maps.iter().collect()), what)
    }

    fn merge(&self, maps: Vec<&'a Value>, what: &str) -> Result<Entries<'a>> {
        let mut all = Entries::new();
        for map in maps.into_iter().filter(|map| !map.is_null()) {
            let expected = || self.expected(&format!("{what} as `NAME: VALUE`"), map);
            for (name, value) in map.as_object().ok_or_else(expected)? {
                self.check_literal(name, what)?;
                ensure!(all.iter().all(|(earlier, _)| name != earlier), "`{name}` is given twice");
                all.push((name, value));
            }
        }
        Ok(all)
    }

    fn check_literal(&self, name: &str, what: &str) -> Result<()> {
        let name = (!self.file.is_literal(name)).then(|| self.file.outline(name));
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
