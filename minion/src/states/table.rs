//! Declares the built-in state functions, and collects them into a table.

use brine_states::StateDef;

use crate::exec::{BlockingContext, HostStates};

/// The context of a state function on this host.
pub(super) type Context<'a> = brine_states::Context<'a, BlockingContext>;

/// The state functions of one [`states!`] block.
pub(super) struct Declared(pub(super) &'static [StateDef<BlockingContext>]);

inventory::collect!(Declared);

/// Returns a table with the state functions of every [`states!`] block in the program.
pub(crate) fn declared_states() -> HostStates {
    let states = inventory::iter::<Declared>.into_iter().flat_map(|declared| declared.0);
    HostStates::new(states.collect())
}

/// Declares built-in state functions: types that implement `State<BlockingContext>`. No other table
/// has to list them.
macro_rules! states {
    ($($state:ty),+ $(,)?) => {
        const STATES: &[brine_states::StateDef<$crate::exec::BlockingContext>] =
            &[$(brine_states::StateDef::of::<$state>()),+];

        inventory::submit!($crate::states::table::Declared(STATES));
    };
}
pub(super) use states;

/// Declares a `wait` state, which does nothing when applied, and runs another state when a watched
/// state changes.
macro_rules! waiting {
    ($type:ident($other:ty), $name:literal, $help:literal) => {
        #[derive(serde::Deserialize)]
        #[serde(transparent)]
        struct $type($other);

        impl State<BlockingContext> for $type {
            const NAME: &str = $name;
            const HELP: &str = $help;
            const EXTRA: brine_states::ExtraArguments = <$other as State<BlockingContext>>::EXTRA;
            const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> =
                Some(|waiting, context| waiting.0.apply(context));

            fn apply(self, _: &Context<'_>) -> Result<Outcome> {
                Ok(Outcome::unchanged(""))
            }

            fn check(&self) -> Result<()> {
                self.0.check()
            }
        }
    };
}
pub(super) use waiting;
