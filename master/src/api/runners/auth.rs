//! The `auth.check` runner, which says what the rules decide for a call, and by which rule.

use anyhow::{Result, bail};
use brine_access::{Origin, Perms, Policy, Principal, Rights, Rule, Via, Who};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::accounts;
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::cli::UsageError;
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_wire::Call;
use brine_wire::value::Value;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

use super::{Need, Runner, RunnerContext};
use crate::api::{Master, decision};
use crate::query::fleet::{TargetQuery, Unadmitted, abbreviated_list};

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Check>(Need::Full)];

/// The value of `eauth` for a user of the master's host.
const LOCAL: &str = "publisher_acl";

#[derive(Deserialize)]
struct Check {
    user: String,
    tgt: String,
    fun: String,
    args: Rest,
    tgt_type: Option<TargetKind>,
    eauth: Option<String>,
    groups: Option<OneOrMany<String>>,
    kwargs: Keywords,
}

#[derive(Serialize)]
struct Verdict {
    allowed: bool,
    user: String,
    reason: String,
    rules: Vec<ShownRule>,
}

#[derive(Serialize)]
struct ShownRule {
    rule: Value,
    source: String,
    /// How many of the job's targets it admits.
    #[serde(skip_serializing_if = "Option::is_none")]
    targets: Option<usize>,
}

impl ShownRule {
    fn new(rule: &Rule, targets: Option<usize>) -> Self {
        Self { rule: rule.text.clone(), source: rule.source.clone(), targets }
    }
}

impl Function<RunnerContext, ()> for Check {
    const NAME: &str = "auth.check";
    const HELP: &str = "Says whether a user may call a function on a compound target, and by which \
        rules. The target @runner or @wheel asks about such a function. eauth is the user's source, \
        or publisher_acl. groups are those that the source would report. The user token:NAME is a \
        program's token.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let Self { user, tgt, fun, args, tgt_type, eauth, groups, kwargs } = self;
        let (master, policy) = (&run.master, run.master.policy.get());
        let (principal, user) = match user.strip_prefix("token:").filter(|_| eauth.is_none()) {
            Some(name) => (token_principal(master, name).await?, user.clone()),
            None => {
                let (policy, groups) = (policy.clone(), groups.map(|groups| groups.0));
                let who = blocking(move || identify(&policy, &user, eauth.as_deref(), groups));
                let who = who.await?;
                let account = who.account();
                (Principal::new(who, Via::Socket, Origin::Master), account)
            }
        };
        let rights = policy.rights(&principal);
        let lists = match (policy.rules_of(&principal.who), &principal.limits[..]) {
            (None, []) => None,
            (own, limits) => Some([limits, own.as_deref().unwrap_or_default()].concat()),
        };
        let call = Call { function: fun, args: args.0, kwargs: kwargs.0 };
        let own = lists.as_deref().unwrap_or_default();
        let (refusal, rules) = match tgt.as_str() {
            "@runner" => {
                let rules = own.iter().flat_map(|perms| perms.admitting_runner(&call));
                let refusal = rights.runner(&call, master.need_of(&call.function)).err();
                (refusal.map(|it| it.0), rules.map(|it| ShownRule::new(it, None)).collect())
            }
            "@wheel" => {
                let rules = own.iter().flat_map(|perms| perms.admitting_wheel(&call));
                let refusal = rights.wheel(&call, Need::Granted).err();
                (refusal.map(|it| it.0), rules.map(|it| ShownRule::new(it, None)).collect())
            }
            _ => {
                let spec = TargetSpec::new(tgt_type.unwrap_or(TargetKind::Compound), tgt.as_str());
                check_job(master, &spec, &call, &rights, own).await?
            }
        };
        let allowed = refusal.is_none();
        let reason = match (refusal, lists.is_some()) {
            (Some(_), _) if rights.is_empty() => {
                let local = Who::Local { name: principal.who.name().into(), groups: Vec::new() };
                match policy.rules_of(&local).is_some_and(|it| !it.is_empty()) {
                    true => format!("no rule is for {user}, but eauth={LOCAL} has that name"),
                    false => format!("no rule is for {user}"),
                }
            }
            (Some(why), _) => why,
            (None, true) => "the rules admit it".into(),
            (None, false) => "root and the master's own user need no rule".into(),
        };
        run.reply(Verdict { allowed, user, reason, rules }).await
    }
}

/// Returns why the job would be refused, and the rules that admit its function.
async fn check_job(
    master: &Master,
    spec: &TargetSpec,
    call: &Call,
    rights: &Rights,
    lists: &[Perms],
) -> Result<(Option<String>, Vec<ShownRule>)> {
    let resolver = &master.resolver;
    let resolved = TargetQuery::evaluate(spec, resolver).await?.resolve_deterministic().await?;
    let (resolved, all) = Unadmitted::of(resolved).await?;
    let (mut rules, total) = (Vec::new(), all.count());
    for rule in Vec::from_iter(lists.iter().flat_map(|perms| perms.admitting_job(call))) {
        let left = match rule.target() {
            Some(target) => resolver.without_admitted(all.clone(), target, false).await?.count(),
            None => 0,
        };
        rules.push(ShownRule::new(rule, Some(total - left)));
    }
    let hosts = rights.hosts_for(call);
    let refusal = match decision::job(call, rights) {
        Err(denied) => Some(denied.0),
        Ok(()) if resolved.len() == 0 && !hosts.is_all() => {
            Some("the target selects nothing now, so no rule's target admits it".into())
        }
        Ok(()) => {
            let left = resolver.outside(&hosts, all).await?;
            let labels = abbreviated_list(left.labels());
            (left.count() > 0).then(|| format!("no rule admits this call on {labels}"))
        }
    };
    if refusal.is_none() && total > 0 {
        rules.retain(|rule| rule.targets != Some(0));
    }
    Ok((refusal, rules))
}

async fn token_principal(master: &Master, name: &str) -> Result<Principal> {
    master.tokens.check_current().await?;
    match master.tokens.list().iter().find(|token| token.name() == Some(name)) {
        Some(token) => Ok(token.grant.principal.clone()),
        None => bail!(UsageError(format!("no token is named {name:?}; see token.list"))),
    }
}

/// Finds the one source that has rules for the user. Blocks on the host's accounts.
fn identify(
    policy: &Policy,
    name: &str,
    eauth: Option<&str>,
    groups: Option<Vec<String>>,
) -> Result<Who> {
    let account = accounts::user(name)?;
    let host_groups = account.as_ref().map(accounts::group_names).transpose()?.unwrap_or_default();
    let groups_in = |source: &str| match &groups {
        Some(given) => given.clone(),
        None if [LOCAL, "pam"].contains(&source) => host_groups.clone(),
        None => Vec::new(),
    };
    let is_owner =
        account.as_ref().is_some_and(|it| it.uid.is_root() || it.uid == Uid::effective());
    let user_of = |source: &str| match source {
        LOCAL if is_owner => Who::Owner { name: name.into() },
        LOCAL => Who::Local { name: name.into(), groups: groups_in(source) },
        _ => Who::User { name: name.into(), eauth: source.into(), groups: groups_in(source) },
    };
    let mut sources = Vec::from_iter(policy.sources());
    match eauth {
        Some(source) if source == LOCAL || sources.contains(&source) => return Ok(user_of(source)),
        Some(source) => bail!(UsageError(format!("external_auth has no source {source:?}"))),
        None if is_owner => return Ok(user_of(LOCAL)),
        None => {}
    }
    // A uid without an account has rules under its number.
    if account.is_some() || name.parse::<u32>().is_ok() {
        sources.push(LOCAL);
    }
    let fallback = sources.first().copied().unwrap_or(LOCAL);
    sources.retain(|source| policy.rules_of(&user_of(source)).is_some_and(|it| !it.is_empty()));
    match sources[..] {
        [] => Ok(user_of(fallback)),
        [only] => Ok(user_of(only)),
        _ => bail!(UsageError(format!(
            "{name} has rules in {}; name one with eauth=",
            sources.join(" and ")
        ))),
    }
}
