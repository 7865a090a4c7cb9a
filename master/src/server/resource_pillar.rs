//! Serves the pillar of a resource to the minion that manages it.

use anyhow::{Context, Result, ensure};
use brine_runtime::daemon::blocking;
use brine_sls::pillar::Subject;
use brine_transport::Responder;
use brine_wire::MinionId;
use brine_wire::minion::pillar::PillarReply;
use brine_wire::minion::resource_states::{CompileResourcePillar, ResourceName};

use crate::api::Master;
use crate::content::pillar::Pillars;
use crate::query::fleet::Resolver;

pub(super) fn serve(
    minion: &MinionId,
    request: CompileResourcePillar,
    responder: Responder,
    master: &Master,
) {
    let (minion, resolver, pillars) =
        (minion.clone(), master.resolver.clone(), master.pillars.clone());
    tokio::spawn(async move {
        responder
            .finish::<CompileResourcePillar>(compile(minion, request, resolver, &pillars).await);
    });
}

pub(super) async fn compile(
    minion: MinionId,
    request: CompileResourcePillar,
    resolver: Resolver,
    pillars: &Pillars,
) -> Result<PillarReply> {
    let asker = minion.clone();
    match blocking(move || subject(asker, request, &resolver)).await {
        Ok(subject) => pillars.for_resource(&minion, subject).await,
        Err(error) => Ok(PillarReply::Failed(format!("{error:#}"))),
    }
}

/// Fails unless the minion has registered the resource, and every other that has is a collector of
/// its group. Blocks on the disk, and possibly on peers.
fn subject(
    minion: MinionId,
    CompileResourcePillar { rtype, id, environment }: CompileResourcePillar,
    resolver: &Resolver,
) -> Result<Subject> {
    let name = ResourceName { minion, rtype, id };
    ensure!(!name.rtype.is_minion(), "a minion is not a resource");
    let mut claims = resolver.find(&name.rtype, &name.id)?;
    let is_undisputed = claims.len() == 1
        || resolver.collector_status(false).sort_by_priority(&mut claims, |(scope, _)| scope);
    let own = claims.into_iter().find(|(scope, _)| scope.minion == name.minion);
    let (_, grains) = own.with_context(|| format!("this minion has not registered {name}"))?;
    ensure!(is_undisputed, "another minion also lists {name}; see `brine-run resource.conflicts`");
    Subject::resource(name, grains, environment)
}
