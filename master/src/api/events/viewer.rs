//! Decides what a user without full rights sees of an event.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use brine_access::{Hosts, Principal, Rights};
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, json};
use brine_wire::{MinionId, Scope};

use super::subject::{JobEvent, Subject};
use crate::api::Master;
use crate::jobs::{JobViewer, Sight, listed_target};
use crate::query::fleet::{Admitted, Resolver};

pub(super) enum Verdict {
    Shown,
    /// Shown with this body, which leaves out what is hidden.
    Narrowed(Value),
    Hidden,
    /// Reported as a gap.
    Lost,
}

/// One user's rights, for one batch of events.
pub(super) struct Viewer<'a> {
    resolver: &'a Resolver,
    account: String,
    rights: Rights,
    jobs: JobViewer,
    evaluated: HashMap<Hosts, Admitted>,
}

impl Verdict {
    fn shown_if(is_shown: bool) -> Self {
        if is_shown { Self::Shown } else { Self::Hidden }
    }
}

impl<'a> Viewer<'a> {
    pub(super) fn new(master: &'a Master, principal: &Principal, rights: Rights) -> Self {
        let jobs = JobViewer::new(principal, &rights, &master.resolver, &master.jobs);
        let (resolver, account) = (&master.resolver, principal.account());
        Self { resolver, account, rights, jobs, evaluated: HashMap::new() }
    }

    pub(super) async fn judge(&mut self, subject: &Subject) -> Result<Verdict> {
        if let Subject::Job(_, JobEvent::FromMinion(sender)) = subject
            && !self.reach().await?.contains(sender)
        {
            return Ok(Verdict::Hidden);
        }
        Ok(match subject {
            Subject::Host(minion) => Verdict::shown_if(self.reach().await?.contains(minion)),
            Subject::Inventory(scope) => Verdict::shown_if(self.reach().await?.has_all_of(scope)),
            Subject::Fleet => Verdict::shown_if(self.rights.reach().is_all()),
            Subject::Presence(body) => presence(body.clone(), &self.reach().await?),
            Subject::Keys => Verdict::shown_if(self.rights.may_wheel("key.list_all")),
            Subject::Account(account) => Verdict::shown_if(*account == self.account),
            Subject::Job(header, event) => match self.jobs.sight(header) {
                Sight::Whole => Verdict::Shown,
                Sight::Hidden => Verdict::Hidden,
                Sight::Among(hosts) => match event {
                    JobEvent::New(jid, body) => self.new_job(*jid, body, hosts).await?,
                    JobEvent::OnMinion(minion) | JobEvent::FromMinion(minion) => {
                        Verdict::shown_if(self.among(hosts).await?.contains(minion))
                    }
                    JobEvent::OnResources(scope, body) => self.returns(scope, body, hosts).await?,
                },
            },
            Subject::Lost => Verdict::Lost,
            Subject::Other => Verdict::Hidden,
        })
    }

    async fn new_job(&mut self, jid: Jid, body: &Value, hosts: Hosts) -> Result<Verdict> {
        let minions = listed_among(&body["minions"], &self.among(hosts.clone()).await?);
        let labels = match body["resources"].as_u64() {
            Some(0) => BTreeSet::from_iter(minions.iter().cloned()),
            _ => self.jobs.labels(jid, &hosts).await?,
        };
        if labels.is_empty() {
            return Ok(Verdict::Hidden);
        }
        let mut body = body.clone();
        body["tgt"] = listed_target(&labels).into();
        body["tgt_type"] = "list".into();
        body["resources"] = (labels.len().saturating_sub(minions.len()) as u64).into();
        body["minions"] = json!(minions);
        body["missing"] = json!([]);
        Ok(Verdict::Narrowed(body))
    }

    async fn returns(&mut self, scope: &Scope, body: &Value, hosts: Hosts) -> Result<Verdict> {
        let admitted = self.among(hosts.clone()).await?;
        if admitted.has_all_of(scope) || !admitted.may_have_any_of(scope) {
            return Ok(Verdict::shown_if(admitted.has_all_of(scope)));
        }
        let Some(returns) = body["returns"].as_object() else { return Ok(Verdict::Hidden) };
        let ids = Vec::from_iter(returns.keys().map(|id| id.as_str().to_owned()));
        let ids = self.jobs.admitted_ids(&hosts, vec![(scope.clone(), ids)]).await?;
        let ids = BTreeSet::from_iter(ids.into_iter().flatten());
        if ids.is_empty() {
            return Ok(Verdict::Hidden);
        }
        let (mut narrowed, mut returns) = (body.clone(), returns.clone());
        returns.retain(|id, _| ids.contains(id.as_str()));
        narrowed["returns"] = returns.into();
        let failed = Vec::from_iter(texts(&body["failed"]).filter(|id| ids.contains(*id)));
        narrowed["failed"] = json!(failed);
        Ok(Verdict::Narrowed(narrowed))
    }

    async fn reach(&mut self) -> Result<Admitted> {
        let hosts = self.rights.reach();
        self.among(hosts).await
    }

    async fn among(&mut self, hosts: Hosts) -> Result<Admitted> {
        if let Some(admitted) = self.evaluated.get(&hosts) {
            return Ok(admitted.clone());
        }
        let admitted = self.resolver.hosts_among(&hosts).await?;
        self.evaluated.insert(hosts, admitted.clone());
        Ok(admitted)
    }
}

fn presence(mut body: Value, reach: &Admitted) -> Verdict {
    let mut is_shown = body.get("present").is_some();
    for field in ["present", "new", "lost"] {
        if let Some(list) = body.get_mut(field) {
            let minions = listed_among(list, reach);
            is_shown |= !minions.is_empty();
            *list = json!(minions);
        }
    }
    if is_shown { Verdict::Narrowed(body) } else { Verdict::Hidden }
}

fn listed_among(minions: &Value, admitted: &Admitted) -> Vec<String> {
    let is_admitted =
        |id: &&str| id.parse::<MinionId>().is_ok_and(|minion| admitted.contains(&minion));
    texts(minions).filter(is_admitted).map(str::to_owned).collect()
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}
