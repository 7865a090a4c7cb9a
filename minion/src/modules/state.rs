//! `state.*`

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::{self, Keywords};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Function;
use brine_sls::data::text;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::pillar::PILLAR_FAILURE;
use super::{CallContext, HostFunction, NoPillar, Return};
use crate::states::{self, Options, Selection, StateCommand};

macro_rules! functions {
    ($($type:ident($($field:ident: $kind:ty),*) $name:literal, $help:expr, $goal:expr;)*) => {
        pub(super) const FUNCTIONS: &[HostFunction] =
            &[HostFunction::of::<Single>(), HostFunction::of::<Test>(), $(HostFunction::of::<$type>()),*];

        $(
            #[derive(Deserialize)]
            struct $type {
                $($field: $kind,)*
                kwargs: Keywords,
            }

            impl Function<CallContext, Return> for $type {
                const NAME: &str = $name;
                const HELP: &str = concat!(
                    $help, " Its keywords are test, pillar, saltenv, pillarenv, exclude, failhard and queue."
                );

                async fn run(self, ctx: CallContext) -> Result<Return> {
                    let Self { $($field,)* kwargs } = self;
                    run_command($goal, options(Self::NAME, kwargs)?, ctx).await
                }
            }
        )*
    };
}

/// SLS names, as a list or a comma-separated string.
type Mods = OneOrMany<String>;

functions! {
    Apply(mods: Option<Mods>) "state.apply",
        "Applies the SLS files that are named, or else all that the top file gives this minion.",
        StateCommand::Apply(mods.map_or(Selection::Top, named));
    Check() "state.check",
        "Reads every SLS without applying it, and lists what Brine does not support, with file and line.",
        StateCommand::Check;
    Highstate() "state.highstate", "Applies all that the top file gives this minion.",
        StateCommand::Apply(Selection::Top);
    ShowHighstate() "state.show_highstate", "Shows the states that the top file gives this minion.",
        StateCommand::ShowHigh(Selection::Top);
    ShowLowSls(mods: Mods) "state.show_low_sls", "Lists the states of SLS files in the order in which they would run.",
        StateCommand::ShowLow(named(mods));
    ShowLowstate() "state.show_lowstate", "Lists this minion's states in the order in which they would run.",
        StateCommand::ShowLow(Selection::Top);
    ShowSls(mods: Mods) "state.show_sls", "Shows the states of SLS files, and of those that they include.",
        StateCommand::ShowHigh(named(mods));
    ShowTop() "state.show_top", "Shows the SLS names that the top file gives this minion, by environment.",
        StateCommand::ShowTop;
    Sls(mods: Mods) "state.sls", "Applies the SLS files that are named.", StateCommand::Apply(named(mods));
    SlsId(id_: String, mods: Mods) "state.sls_id", "Applies one id of SLS files, after all that it needs.",
        StateCommand::ApplyId(id_, named(mods));
}

#[derive(Deserialize)]
struct Single {
    fun: String,
    name: String,
    kwargs: Keywords,
}

impl Function<CallContext, Return> for Single {
    const NAME: &str = "state.single";
    const HELP: &str = "Applies one state, such as `file.absent /tmp/old`. Keywords are its \
        arguments, except those of state.apply.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let is_option = |name: &str| arguments::names::<Options>().contains(&name);
        let (given, state_args): (Vec<_>, Vec<_>) =
            self.kwargs.0.into_iter().partition(|it| is_option(&it.0));
        let state_args = state_args
            .into_iter()
            .map(|(name, argument)| Value::from_iter([(name, argument.value)]));
        self.fun.split_once('.').context("`fun` must be such as file.managed")?;
        let sls = Value::from_iter([(
            self.name,
            Value::from_iter([(self.fun, Value::from_iter(state_args))]),
        )]);
        run_command(
            StateCommand::Apply(Selection::Data(sls)),
            options(Self::NAME, Keywords(given))?,
            ctx,
        )
        .await
    }
}

#[derive(Deserialize)]
struct Test {
    mods: Option<Mods>,
    kwargs: Keywords,
}

impl Function<CallContext, Return> for Test {
    const NAME: &str = "state.test";
    const HELP: &str = "The same as state.apply with test=True.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let mut options = options(Self::NAME, self.kwargs)?;
        options.test = Some(true);
        run_command(StateCommand::Apply(self.mods.map_or(Selection::Top, named)), options, ctx)
            .await
    }
}

fn named(OneOrMany(mods): Mods) -> Selection {
    Selection::Named(
        mods.iter().flat_map(|it| it.split(',')).map(|it| it.trim().to_owned()).collect(),
    )
}

fn options(function: &str, Keywords(given): Keywords) -> Result<Options> {
    let given = given.into_iter().map(|(name, argument)| {
        // An environment name such as 1.10 must stay a string.
        let is_name = name.ends_with("env") && !argument.value.is_null();
        (name, if is_name { text(&argument).into() } else { argument.value })
    });
    Ok(arguments::bind_named(function, &Map::from_iter(given))?)
}

/// Runs a state command. As in Salt, errors that prevent the run are returned as a list of
/// messages.
async fn run_command(command: StateCommand, options: Options, ctx: CallContext) -> Result<Return> {
    // Fail outright, since a template would mistake that list for a result.
    ensure!(ctx.snapshot.is_none(), "state.* cannot be called from within a state run");
    Ok(states::run(command, options, ctx).await.unwrap_or_else(|error| {
        let retcode = if error.is::<NoPillar>() { PILLAR_FAILURE } else { 1 };
        let messages = match error.downcast::<states::CompileErrors>() {
            Ok(states::CompileErrors(messages)) => messages,
            Err(error) => vec![format!("{error:#}")],
        };
        Return { value: messages.into(), retcode }
    }))
}
