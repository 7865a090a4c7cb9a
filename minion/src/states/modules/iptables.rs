//! The `iptables` states.

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::{arguments, yaml};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::AbsolutePath;
use brine_system::iptables::saved::Ruleset;
use brine_system::iptables::{Family, Name, Rule, Table};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::outcome::change;
use crate::exec::{BlockingContext, config_option};
use crate::states::table::{Context, states};

states!(Append, Insert, Delete, ChainPresent, ChainAbsent, SetPolicy, Flush);

/// Salt reports every change of these states under this key.
const CHANGES_KEY: &str = "locale";

/// The `save` argument.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
enum Save {
    #[default]
    No,
    /// The default is the file that restores the rules at boot.
    To(Option<AbsolutePath>),
}

impl TryFrom<Value> for Save {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        Ok(match value {
            Value::Bool(false) => Self::No,
            Value::Bool(true) => Self::To(None),
            Value::String(path) => Self::To(Some(path.try_into()?)),
            _ => bail!("expected True, False or a path"),
        })
    }
}

impl Save {
    /// Saves the rules after a state, and adds the result to its outcome.
    fn after(&self, context: &Context<'_>, family: Family, mut outcome: Outcome) -> Outcome {
        let Self::To(path) = self else { return outcome };
        if context.test {
            return outcome;
        }
        let filters = config_option::value(context.host, "iptables.save_filters");
        match filters.and_then(|it| Ruleset::save(context.host, path.as_deref(), family, &it)) {
            Ok(false) => {}
            Ok(true) => outcome.comment += "\nThe rules were saved",
            Err(error) => {
                outcome.comment += &format!("\nThe rules cannot be saved: {error:#}");
                outcome.result = Some(false);
            }
        }
        outcome
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Append,
    Insert,
    Delete,
}

/// The arguments of a rule's state that are not part of the rule.
#[derive(Deserialize)]
struct Placement {
    name: String,
    table: Option<Name>,
    #[serde(default)]
    family: Family,
    chain: Option<Name>,
    position: Option<i64>,
    #[serde(default)]
    save: Save,
    /// Several rules, each with all of these arguments.
    rules: Option<Vec<Map>>,
}

impl Placement {
    fn check(&self, action: Action) -> Result<()> {
        if let Some(rules) = &self.rules {
            return rules.iter().try_for_each(|rule| Self::split(rule)?.0.check(action));
        }
        ensure!(self.chain.is_some(), "`chain` is missing");
        match (action, self.position) {
            (Action::Insert, None) => bail!("`position` is missing"),
            (Action::Insert, Some(0)) | (Action::Delete, Some(..=0)) => {
                bail!("the first `position` is 1")
            }
            _ => Ok(()),
        }
    }

    /// Splits a member of `rules`.
    fn split(arguments: &Map) -> Result<(Self, Rule)> {
        let mut rule = arguments.clone();
        rule.retain(|name, _| !arguments::names::<Self>().contains(&name.as_str()));
        Ok((yaml::convert(&arguments.clone().into()).context("in `rules`")?, Rule::build(rule)?))
    }

    fn apply(&self, context: &Context<'_>, action: Action) -> Result<Outcome> {
        let Some(rules) = &self.rules else {
            let rule = Rule::build(context.extra.iter().cloned().collect())?;
            let outcome = self.apply_rule(context, action, &rule)?;
            return Ok(self.save.after(context, self.family, outcome));
        };
        let (mut applied, mut warnings) = (Vec::new(), Vec::new());
        let (mut result, mut comments, mut changed) = (Some(true), Vec::new(), Vec::new());
        for arguments in rules {
            let (placement, rule) = Self::split(arguments)?;
            let outcome = placement.apply_rule(context, action, &rule);
            let mut outcome = outcome.unwrap_or_else(|error| Outcome::failed(format!("{error:#}")));
            changed.extend(outcome.changes.remove(CHANGES_KEY));
            comments.push(outcome.comment);
            warnings.extend(outcome.warnings);
            if outcome.result != Some(true) {
                result = outcome.result;
            }
            // A later rule may drop what the failed one was to accept.
            if result == Some(false) {
                break;
            }
            applied.push(placement);
        }
        let changes = if changed.is_empty() { json!({}) } else { json!({CHANGES_KEY: changed}) };
        let outcome =
            Outcome { result, warnings, ..Outcome::changed(comments.join("\n"), changes) };
        // Saving comes last, so that it also covers the later rules.
        Ok(applied.iter().fold(outcome, |outcome, it| it.save.after(context, it.family, outcome)))
    }

    fn apply_rule(&self, context: &Context<'_>, action: Action, rule: &Rule) -> Result<Outcome> {
        let table = Table::new(context.host, &self.table, self.family);
        let chain = self.chain.as_ref().context("`chain` is missing")?;
        // A rule that is described is deleted only where it is, whatever `position` says.
        let index = self.position.filter(|_| action == Action::Delete && rule.is_empty());
        let (subject, exists) = match index {
            Some(index) => {
                (format!("Rule {index} of {chain}"), index as usize <= table.count(Some(chain))?)
            }
            None => {
                ensure!(!rule.is_empty(), "the rule has no match and no `jump`");
                (format!("The rule `{rule}` of {chain}"), table.has(chain, rule)?)
            }
        };
        let (is_wanted, done) =
            if action == Action::Delete { (false, "deleted") } else { (true, "set") };
        let mut outcome = match exists == is_wanted {
            true => Outcome::unchanged(format!("{subject} is already {done}")),
            false => report(context, &self.name, &subject, done, &|| match (action, index) {
                (Action::Append, _) => table.append(chain, rule),
                (Action::Insert, _) => table.insert(chain, self.position.unwrap_or(1), rule),
                (Action::Delete, None) => table.delete_all(chain, rule),
                (Action::Delete, Some(index)) => table.delete_at(chain, index as usize),
            })?,
        };
        if action == Action::Append && self.position.is_some() {
            outcome
                .warnings
                .push("The argument `position` was ignored; it needs iptables.insert.".into());
        }
        Ok(outcome)
    }
}

fn report(
    context: &Context<'_>,
    name: &str,
    subject: &str,
    done: &str,
    apply: &dyn Fn() -> Result<()>,
) -> Result<Outcome> {
    change(context, subject, done, &|| apply().map(|()| json!({CHANGES_KEY: name})))
}

/// Declares the state of an [`Action`].
macro_rules! rule_state {
    ($action:ident, $name:literal, $help:literal) => {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct $action(Placement);

        impl State<BlockingContext> for $action {
            const NAME: &str = $name;
            const HELP: &str = concat!($help, " Any other argument is an option of the rule.");
            const EXTRA: ExtraArguments = ExtraArguments::PassedExcept(&[]);

            fn check(&self) -> Result<()> {
                self.0.check(Action::$action)
            }

            fn apply(self, context: &Context<'_>) -> Result<Outcome> {
                self.0.apply(context, Action::$action)
            }
        }
    };
}

rule_state!(Append, "iptables.append", "Appends a rule to a chain that does not have it.");
rule_state!(Insert, "iptables.insert", "Inserts a rule into a chain that does not have it.");
rule_state!(Delete, "iptables.delete", "Deletes a rule from a chain.");

#[derive(Deserialize)]
struct Chain {
    name: Name,
    table: Option<Name>,
    #[serde(default)]
    family: Family,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct ChainPresent(Chain);

impl State<BlockingContext> for ChainPresent {
    const NAME: &str = "iptables.chain_present";
    const HELP: &str = "Creates a chain.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (name, table) = (&self.0.name, Table::new(context.host, &self.0.table, self.0.family));
        if table.has_chain(name)? {
            return Ok(Outcome::unchanged(format!("Chain {name} already exists")));
        }
        report(context, name, &format!("Chain {name}"), "created", &|| table.create_chain(name))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct ChainAbsent(Chain);

impl State<BlockingContext> for ChainAbsent {
    const NAME: &str = "iptables.chain_absent";
    const HELP: &str = "Deletes a chain, with its rules.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (name, table) = (&self.0.name, Table::new(context.host, &self.0.table, self.0.family));
        if !table.has_chain(name)? {
            return Ok(Outcome::unchanged(format!("Chain {name} is already absent")));
        }
        report(context, name, &format!("Chain {name}"), "deleted", &|| {
            // A chain that cannot be deleted keeps its rules.
            ensure!(table.policy(name)?.is_none(), "{name} is a built-in chain");
            ensure!(!table.is_referenced(name)?, "a rule still jumps to {name}");
            table.flush(Some(name))?;
            table.delete_chain(name)
        })
    }
}

#[derive(Deserialize)]
struct SetPolicy {
    name: String,
    table: Option<Name>,
    #[serde(default)]
    family: Family,
    chain: Name,
    policy: Name,
    #[serde(default)]
    save: Save,
}

impl State<BlockingContext> for SetPolicy {
    const NAME: &str = "iptables.set_policy";
    const HELP: &str = "Sets the policy of a built-in chain.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, chain, policy, .. } = &self;
        let table = Table::new(context.host, &self.table, self.family);
        let (subject, done) = (format!("The policy of {chain}"), format!("set to {policy}"));
        let outcome = match table.policy(chain)?.as_deref() == Some(&**policy) {
            true => Outcome::unchanged(format!("{subject} is already {done}")),
            false => report(context, name, &subject, &done, &|| table.set_policy(chain, policy))?,
        };
        Ok(self.save.after(context, self.family, outcome))
    }
}

#[derive(Deserialize)]
struct Flush {
    name: String,
    table: Option<Name>,
    #[serde(default)]
    family: Family,
    chain: Option<Name>,
}

impl State<BlockingContext> for Flush {
    const NAME: &str = "iptables.flush";
    const HELP: &str = "Deletes the rules of `chain`, or of all chains in a table.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let table = Table::new(context.host, &self.table, self.family);
        let subject =
            self.chain.as_ref().map_or("The table".into(), |chain| format!("Chain {chain}"));
        if table.count(self.chain.as_deref())? == 0 {
            return Ok(Outcome::unchanged(format!("{subject} has no rules")));
        }
        report(context, &self.name, &subject, "flushed", &|| table.flush(self.chain.as_ref()))
    }
}
