//! The `token.*` runners. Without full rights, a user sees and revokes only their own tokens.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_access::{Denied, Perms, Principal, Via, Who};
use brine_runtime::cli::UsageError;
use brine_runtime::function::Function;
use brine_runtime::ipc::NotFound;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::layout::{Layout, Page};
use super::{Need, ReplyItem, Runner, RunnerContext};
use crate::inventory::history::{format_time, parse_age};
use crate::tokens::{CODE_LIFETIME, MAX_LIFETIME, Token, expiry_after};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Code>(Need::Granted),
    Runner::of::<Create>(Need::Granted),
    Runner::of::<List>(Need::Granted),
    Runner::of::<Revoke>(Need::Granted),
];

const DEFAULT_TTL: &str = "30d";
const MAX_NAME_BYTES: usize = 64;

/// A session has neither the first nor the last.
const COLUMNS: [&str; 6] = ["name", "user", "from", "created", "expires", "perms"];

#[derive(Deserialize)]
struct Create {
    name: String,
    perms: Perms,
    ttl: Option<String>,
}

impl Function<RunnerContext, ()> for Create {
    const NAME: &str = "token.create";
    const HELP: &str = "Creates a token for a program, and shows it once. perms is a list of rules \
        as in external_auth. The token never has more rights than you have. ttl is 30d by default.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        check_is_person(&run.principal)?;
        let Self { name, perms, ttl } = self;
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let rule =
                format!("1 to {MAX_NAME_BYTES} letters, digits, dots, dashes or underscores");
            bail!(UsageError(format!("a token's name has {rule}")));
        }
        let lifetime = parse_ttl(ttl.as_deref().unwrap_or(DEFAULT_TTL))?;
        perms
            .check_for(&run.rights, &run.master.nodegroups.get())
            .map_err(|why| UsageError(format!("{why:#}")))?;
        let is_empty = run.rights.clone().within(vec![perms.clone()]).is_empty();
        ensure!(!is_empty, UsageError("perms is empty, so the token could do nothing".into()));

        let mut principal = run.principal.clone();
        principal.limits.push(perms);
        let created = run.master.tokens.create(principal, Some(name), expiry_after(lifetime));
        let (secret, token) = created.await?;
        let mut answer = describe(&token);
        answer["token"] = secret.into();
        run.reply(answer).await
    }
}

#[derive(Deserialize)]
struct List {
    #[serde(default)]
    sessions: bool,
    format: Option<Layout>,
}

impl Function<RunnerContext, ()> for List {
    const NAME: &str = "token.list";
    const HELP: &str = "Lists programs' tokens, or with sessions=True the users' sessions.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let mut tokens = visible_tokens(&run).await?;
        tokens.retain(|token| token.name().is_none() == self.sessions);
        tokens.sort_by(|one, other| one.name().cmp(&other.name()));
        let rows = Vec::from_iter(tokens.iter().map(describe));
        let Some(layout) = self.format else { return run.reply(rows).await };
        let columns = if self.sessions { &COLUMNS[1..5] } else { &COLUMNS[..] };
        let mut page = Page::with_header(layout, columns);
        rows.iter().for_each(|row| page.push_map(row, columns));
        run.sink.send(ReplyItem::Text(page.take()?)).await
    }
}

#[derive(Deserialize)]
struct Revoke {
    name: Option<String>,
    user: Option<String>,
}

impl Function<RunnerContext, ()> for Revoke {
    const NAME: &str = "token.revoke";
    const HELP: &str = "Revokes a program's token, or with user=NAME a user's sessions and the tokens \
        that they created. Their open streams end. Write EAUTH:NAME for the user of one source.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let mut tokens = visible_tokens(&run).await?;
        match (&self.name, &self.user) {
            (Some(name), None) => {
                tokens.retain(|token| token.name() == Some(name.as_str()));
                let why = format!("you have no token named {name:?}; for a user, write user=NAME");
                ensure!(!tokens.is_empty(), NotFound(why));
            }
            (None, Some(user)) => {
                tokens.retain(|token| {
                    let who = &token.grant.principal.who;
                    who.name() == user || who.account() == *user
                });
                let why = format!("you can revoke no session or token of the user {user:?}");
                ensure!(!tokens.is_empty(), NotFound(why));
            }
            _ => bail!(UsageError("give either a token's name or user=NAME".into())),
        }
        let hashes = Vec::from_iter(tokens.iter().map(|token| token.hash));
        let absent = run.master.tokens.revoke(&hashes).await?;
        if !absent.is_empty() {
            run.sink
                .warn(format!("this takes effect on {absent} only once it is reachable"))
                .await?;
        }
        let names = Vec::from_iter(tokens.iter().filter_map(Token::name));
        run.reply(json!({"tokens": names, "sessions": tokens.len() - names.len()})).await
    }
}

#[derive(Deserialize)]
struct Code {}

impl Function<RunnerContext, ()> for Code {
    const NAME: &str = "token.code";
    const HELP: &str = "Shows a code that signs you in to the API once, within ten minutes. It is the \
        password for the eauth `code`.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        check_is_person(&run.principal)?;
        let expires = format_time(expiry_after(CODE_LIFETIME).0);
        let code = run.master.tokens.issue_code(&run.principal)?;
        run.reply(json!({"code": code, "expires": expires})).await
    }
}

/// What a program's token created would survive its revocation, and what a reaction created would
/// belong to nobody.
fn check_is_person(principal: &Principal) -> Result<()> {
    let is_user = matches!(principal.who, Who::Owner { .. } | Who::Local { .. } | Who::User { .. });
    ensure!(
        is_user && principal.via != Via::Hook && principal.account() == principal.who.account(),
        Denied(
            "only a user can create a token, not a program's token, a hook or a reaction".into()
        )
    );
    Ok(())
}

fn parse_ttl(text: &str) -> Result<Duration> {
    let ttl = parse_age(text).or_else(|| text.parse().ok().map(Duration::from_secs));
    let ttl = ttl.filter(|ttl| (Duration::from_secs(1)..=MAX_LIFETIME).contains(ttl));
    let why = || format!("ttl={text} is not a time from 1s to 3650d, such as 90m, 12h or 30d");
    Ok(ttl.ok_or_else(|| UsageError(why()))?)
}

/// A program's token sees only itself.
async fn visible_tokens(run: &RunnerContext) -> Result<Vec<Token>> {
    let (tokens, account) = (&run.master.tokens, run.principal.account());
    tokens.check_current().await?;
    let is_visible = |token: &Token| {
        let owner = &token.grant.principal;
        run.rights.is_full() || owner.who.account() == account || owner.account() == account
    };
    Ok(tokens.list().into_iter().filter(is_visible).collect())
}

fn describe(token: &Token) -> Value {
    let Principal { who, from, limits, .. } = &token.grant.principal;
    let mut row = json!({
        "user": who.account(),
        "from": from.to_string(),
        "created": format_time(token.grant.created.0),
        "expires": format_time(token.expires.0),
    });
    if let Some(name) = token.name() {
        row["name"] = name.into();
        row["perms"] = limits.last().map_or(Value::Null, Perms::to_value);
    }
    row
}
