//! `match.*`: tests whether a target selects this minion, using the master's reference matcher.

use anyhow::Result;
use brine_matchers::{Entity, PillarMatches, Target, TargetKind, TargetSpec};
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;
use brine_wire::{MinionId, ResourceType};

use crate::exec::{CallContext, functions, grains, pillar};

functions! {
    /// Returns whether a glob matches the id.
    async "match.glob"(ctx, tgt: String, minion_id: Option<MinionId>) {
        selects(&ctx, TargetSpec::new(TargetKind::Glob, tgt), minion_id).await
    }

    /// Returns whether a regex matches the id.
    async "match.pcre"(ctx, tgt: String, minion_id: Option<MinionId>) {
        selects(&ctx, TargetSpec::new(TargetKind::Pcre, tgt), minion_id).await
    }

    /// Returns whether a list, or a comma-separated string, contains the id.
    async "match.list"(ctx, tgt: OneOrMany<String>, minion_id: Option<MinionId>) {
        selects(&ctx, TargetSpec::new(TargetKind::List, tgt.0.join(",")), minion_id).await
    }

    /// Returns whether a grain matches a glob, as in `os:Deb*`.
    async "match.grain"(ctx, tgt: String, delimiter: Option<String>) {
        let spec = TargetSpec { text: tgt, kind: TargetKind::Grain, delimiter };
        selects(&ctx, spec, None).await
    }

    /// Returns whether a grain matches a regex, as in `os:(Debian|Ubuntu)`.
    async "match.grain_pcre"(ctx, tgt: String, delimiter: Option<String>) {
        let spec = TargetSpec { text: tgt, kind: TargetKind::GrainPcre, delimiter };
        selects(&ctx, spec, None).await
    }

    /// Returns whether a pillar value matches a glob, as in `db:role:ma*`.
    async "match.pillar"(ctx, tgt: String, delimiter: Option<String>) {
        let spec = TargetSpec { text: tgt, kind: TargetKind::Pillar, delimiter };
        selects(&ctx, spec, None).await
    }

    /// Returns whether a pillar value matches a regex, as in `db:role:(main|standby)`.
    async "match.pillar_pcre"(ctx, tgt: String, delimiter: Option<String>) {
        let spec = TargetSpec { text: tgt, kind: TargetKind::PillarPcre, delimiter };
        selects(&ctx, spec, None).await
    }

    /// Returns whether the minion has an address in a subnet.
    async "match.ipcidr"(ctx, tgt: String) {
        selects(&ctx, TargetSpec::new(TargetKind::Ipcidr, tgt), None).await
    }

    /// Returns whether a compound target selects the minion.
    async "match.compound"(ctx, tgt: String, minion_id: Option<MinionId>) {
        selects(&ctx, TargetSpec::new(TargetKind::Compound, tgt), minion_id).await
    }
}

/// Matches this minion or the call's resource against the target, under `id` if one is given. Fails
/// if the target needs pillar and none is available.
pub(super) async fn selects(
    ctx: &CallContext,
    spec: TargetSpec,
    id: Option<MinionId>,
) -> Result<bool> {
    let nodegroups = ctx.nodegroups();
    let target = blocking(move || Target::parse(&spec, &nodegroups)).await?;
    let pillar = if target.needs_pillar() { Some(pillar::current(ctx, None).await?) } else { None };
    let resource = ctx.resource_name().filter(|_| id.is_none()).cloned();
    let (grains, id) = (grains::current(ctx).await?, id.unwrap_or_else(|| ctx.settings.id.clone()));
    blocking(move || {
        let (rtype, pillar) = (ResourceType::minion(), pillar.as_ref().map(|it| &it.values));
        let entity = match &resource {
            Some(name) => Entity::new(&name.id, &name.rtype, &name.minion, Some(&grains)),
            None => Entity::new(id.as_str(), &rtype, &id, Some(&grains)),
        };
        Ok(target.matches(&Entity { pillar, ..entity })? == Some(true))
    })
    .await
}

/// Evaluates the target's pillar terms, if any, for this minion.
pub(crate) async fn resolve_pillar_terms(ctx: &CallContext, target: &mut Target) -> Result<()> {
    if target.needs_pillar() {
        let (pillar, mut matches) = (pillar::current(ctx, None).await?, PillarMatches::default());
        matches.evaluate(target, ctx.settings.id.clone(), &pillar.values)?;
        target.resolve_pillar(&matches.into());
    }
    Ok(())
}
