//! The packet filter, through `iptables` and `ip6tables`.

mod rule;
pub mod saved;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::command::SystemCommand;
use crate::{Exec, check_characters, checked_text};

pub use rule::Rule;

checked_text!(
    /// The name of a table, a chain or a policy.
    Name,
    |text| check_characters(text, "a name in iptables", "-_.:+@/")
);

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    #[default]
    Ipv4,
    Ipv6,
}

impl Family {
    pub fn program(self) -> &'static str {
        if self == Self::Ipv4 { "iptables" } else { "ip6tables" }
    }
}

pub struct Table<'a> {
    ctx: &'a dyn Exec,
    family: Family,
    name: &'a str,
}

impl<'a> Table<'a> {
    /// The default table is `filter`.
    pub fn new(ctx: &'a dyn Exec, name: &'a Option<Name>, family: Family) -> Self {
        Self { ctx, family, name: name.as_deref().unwrap_or("filter") }
    }

    fn command(&self, words: &[&str]) -> SystemCommand {
        let command = SystemCommand::new(self.family.program()).args(["--wait", "-t", self.name]);
        command.args(words.iter().copied())
    }

    fn run(&self, words: &[&str], rule: &Rule) -> Result<()> {
        self.ctx.output(self.command(words).args(&rule.0)).map(drop)
    }

    /// The table's lines that begin with this flag, each as its chain and the rest.
    fn listed(&self, flag: &str) -> Result<Vec<(String, String)>> {
        let parse = |line: &str| {
            let line = line.strip_prefix(flag)?.trim_start();
            let (chain, rest) = line.split_once(' ').unwrap_or((line, ""));
            Some((chain.to_owned(), rest.to_owned()))
        };
        Ok(self.ctx.output(self.command(&["-S"]))?.lines().filter_map(parse).collect())
    }

    /// `None` unless this is a built-in chain.
    pub fn policy(&self, chain: &str) -> Result<Option<String>> {
        Ok(self.listed("-P")?.into_iter().find(|(name, _)| name == chain).map(|(_, policy)| policy))
    }

    pub fn set_policy(&self, chain: &Name, policy: &Name) -> Result<()> {
        self.run(&["-P", chain, policy], &Rule::default())
    }

    pub fn has_chain(&self, chain: &str) -> Result<bool> {
        Ok(self.listed("-N")?.iter().any(|(name, _)| name == chain)
            || self.policy(chain)?.is_some())
    }

    pub fn create_chain(&self, chain: &Name) -> Result<()> {
        self.run(&["-N", chain], &Rule::default())
    }

    /// The chain must be empty.
    pub fn delete_chain(&self, chain: &Name) -> Result<()> {
        self.run(&["-X", chain], &Rule::default())
    }

    /// Whether a rule jumps to the chain, which then cannot be deleted.
    pub fn is_referenced(&self, chain: &str) -> Result<bool> {
        let endings = [format!("-j {chain}"), format!("-g {chain}")];
        Ok(self.listed("-A")?.iter().any(|(_, rule)| endings.iter().any(|it| rule.ends_with(it))))
    }

    /// The number of rules in a chain, or in the whole table.
    pub fn count(&self, chain: Option<&str>) -> Result<usize> {
        Ok(self.listed("-A")?.iter().filter(|(name, _)| chain.is_none_or(|it| it == name)).count())
    }

    /// Deletes the rules of a chain, or of the whole table.
    pub fn flush(&self, chain: Option<&Name>) -> Result<()> {
        self.ctx.output(self.command(&["-F"]).args(chain.map(Name::to_string))).map(drop)
    }

    pub fn has(&self, chain: &Name, rule: &Rule) -> Result<bool> {
        let output = self.ctx.run(self.command(&["-C", chain]).args(&rule.0))?;
        // Status 2 is for a malformed rule, but also for one whose target or set does not exist.
        let is_malformed =
            ["unknown option", "Bad argument"].iter().any(|it| output.stderr.contains(it));
        ensure!(
            (0..=2).contains(&output.function_retcode) && !is_malformed,
            "{} cannot check the rule: {}",
            self.family.program(),
            output.stderr
        );
        Ok(output.succeeded())
    }

    pub fn append(&self, chain: &Name, rule: &Rule) -> Result<()> {
        self.run(&["-A", chain], rule)
    }

    /// The first position is 1. A negative one counts from the end: -1 is before the last rule.
    pub fn insert(&self, chain: &Name, position: i64, rule: &Rule) -> Result<()> {
        let position = match position {
            ..0 => (self.count(Some(chain))? as i64 + position + 1).max(1),
            _ => position,
        };
        self.run(&["-I", chain, &position.to_string()], rule)
    }

    pub fn delete(&self, chain: &Name, rule: &Rule) -> Result<()> {
        self.run(&["-D", chain], rule)
    }

    /// Deletes every copy of a rule that the chain has.
    pub fn delete_all(&self, chain: &Name, rule: &Rule) -> Result<()> {
        while self.has(chain, rule)? {
            self.delete(chain, rule)?;
        }
        Ok(())
    }

    pub fn delete_at(&self, chain: &Name, position: usize) -> Result<()> {
        self.run(&["-D", chain, &position.to_string()], &Rule::default())
    }
}
