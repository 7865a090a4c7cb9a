//! `iptables.*`

use anyhow::{Context, Result, bail};
use brine_runtime::arguments::Keywords;
use brine_system::Exec;
use brine_system::command::SystemCommand;
use brine_system::filesystem::AbsolutePath;
use brine_system::iptables::saved::Ruleset;
use brine_system::iptables::{Family, Name, Rule, Table};
use brine_wire::Argument;
use brine_wire::value::{Map, Value};

use crate::exec::{config_option, functions};

functions! {
    /// Returns the version of iptables.
    "iptables.version"(ctx, #[serde(default)] family: Family) {
        let output = ctx.output(SystemCommand::new(family.program()).arg("--version"))?;
        Ok(output.split(' ').nth(1).unwrap_or_default().to_owned())
    }

    /// Returns the rule that the keywords describe, or with full=True the whole command.
    "iptables.build_rule"(
        _,
        table: Option<Name>,
        chain: Option<Name>,
        command: Option<Name>,
        position: Option<i64>,
        #[serde(default)] full: bool,
        #[serde(default)] family: Family,
        kwargs: Keywords,
    ) {
        let rule = rule_from(kwargs)?;
        if !full {
            return Ok(rule.to_string());
        }
        let (chain, command) = chain.zip(command).context("`full` needs `chain` and `command`")?;
        let (program, table) = (family.program(), table.as_deref().unwrap_or("filter"));
        let dashes = if command.len() == 1 { "-" } else { "--" };
        let position = position.map(|position| format!(" {position}")).unwrap_or_default();
        Ok(format!("{program} --wait -t {table} {dashes}{command} {chain}{position} {rule}"))
    }

    /// Returns each table's chains, with their policies and rules.
    "iptables.get_rules"(ctx, #[serde(default)] family: Family) {
        Ruleset::current(ctx, family)?.describe()
    }

    /// As `iptables.get_rules`, from the saved file.
    "iptables.get_saved_rules"(ctx, conf_file: Option<AbsolutePath>, #[serde(default)] family: Family) {
        Ruleset::read(ctx, conf_file.as_deref(), family)?.describe()
    }

    /// Returns the policy of a built-in chain, or None.
    "iptables.get_policy"(ctx, table: Option<Name>, chain: Name, #[serde(default)] family: Family) {
        Table::new(ctx, &table, family).policy(&chain)
    }

    /// As `iptables.get_policy`, from the saved file.
    "iptables.get_saved_policy"(
        ctx,
        table: Option<Name>,
        chain: Name,
        conf_file: Option<AbsolutePath>,
        #[serde(default)] family: Family,
    ) {
        let tables = Value::from(Ruleset::read(ctx, conf_file.as_deref(), family)?.describe()?);
        Ok(tables[table.as_deref().unwrap_or("filter")][&*chain]["policy"].clone())
    }

    /// Sets the policy of a built-in chain.
    "iptables.set_policy"(
        ctx,
        table: Option<Name>,
        chain: Name,
        policy: Name,
        #[serde(default)] family: Family,
    ) {
        Table::new(ctx, &table, family).set_policy(&chain, &policy).map(|()| "")
    }

    /// Saves the current rules, by default in the file that restores them at boot.
    "iptables.save"(ctx, filename: Option<AbsolutePath>, #[serde(default)] family: Family) {
        let filters = config_option::value(ctx, "iptables.save_filters")?;
        let is_changed = Ruleset::save(ctx, filename.as_deref(), family, &filters)?;
        Ok(if is_changed { "The rules were saved" } else { "The rules are already saved" })
    }

    /// Returns whether a chain has a rule.
    "iptables.check"(ctx, table: Option<Name>, chain: Name, rule: Rule, #[serde(default)] family: Family) {
        Table::new(ctx, &table, family).has(&chain, &rule)
    }

    /// Returns whether a chain exists.
    "iptables.check_chain"(ctx, table: Option<Name>, chain: Name, #[serde(default)] family: Family) {
        Table::new(ctx, &table, family).has_chain(&chain)
    }

    /// Creates a chain.
    "iptables.new_chain"(ctx, table: Option<Name>, chain: Name, #[serde(default)] family: Family) {
        Table::new(ctx, &table, family).create_chain(&chain).map(|()| true)
    }

    /// Deletes an empty chain.
    "iptables.delete_chain"(ctx, table: Option<Name>, chain: Name, #[serde(default)] family: Family) {
        Table::new(ctx, &table, family).delete_chain(&chain).map(|()| true)
    }

    /// Appends a rule to a chain. Returns False if the chain has it already.
    "iptables.append"(ctx, table: Option<Name>, chain: Name, rule: Rule, #[serde(default)] family: Family) {
        let table = Table::new(ctx, &table, family);
        if table.has(&chain, &rule)? { Ok(false) } else { table.append(&chain, &rule).map(|()| true) }
    }

    /// Inserts a rule into a chain. Returns False if the chain has it already.
    "iptables.insert"(
        ctx,
        table: Option<Name>,
        chain: Name,
        position: i64,
        rule: Rule,
        #[serde(default)] family: Family,
    ) {
        let table = Table::new(ctx, &table, family);
        match table.has(&chain, &rule)? {
            true => Ok(Value::Bool(false)),
            false => table.insert(&chain, position, &rule).map(|()| "".into()),
        }
    }

    /// Deletes a rule, which is given in full or by its position.
    "iptables.delete"(
        ctx,
        table: Option<Name>,
        chain: Name,
        position: Option<usize>,
        rule: Option<Rule>,
        #[serde(default)] family: Family,
    ) {
        let table = Table::new(ctx, &table, family);
        match (position, rule) {
            (Some(position), None) => table.delete_at(&chain, position)?,
            (None, Some(rule)) => table.delete(&chain, &rule)?,
            _ => bail!("give either `position` or `rule`"),
        }
        Ok("")
    }

    /// Deletes the rules of a chain, or of all chains in a table.
    "iptables.flush"(ctx, table: Option<Name>, #[serde(default)] chain: String, #[serde(default)] family: Family) {
        let chain = (!chain.is_empty()).then(|| Name::try_from(chain)).transpose()?;
        Table::new(ctx, &table, family).flush(chain.as_ref()).map(|()| "")
    }
}

/// A state's own arguments are left out. The others are used as they were typed, because YAML
/// reads the range `20:21` as a number.
fn rule_from(Keywords(mut keywords): Keywords) -> Result<Rule> {
    keywords.retain(|(name, _)| !["name", "state", "save"].contains(&name.as_str()));
    let as_typed = |Argument { value, typed }| match typed {
        Some(text) if value.is_number() => text.into(),
        _ => value,
    };
    Rule::build(Map::from_iter(keywords.into_iter().map(|(name, it)| (name, as_typed(it)))))
}
