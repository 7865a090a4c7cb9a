//! Declares the built-in execution functions, and collects them into a registry.

use brine_runtime::function::{FunctionDef, Return};

use super::{CallContext, HostRegistry};

pub(crate) type HostFunction = FunctionDef<CallContext, Return>;

/// The functions of one [`functions!`] block.
pub(crate) struct Declared(pub(crate) &'static [HostFunction]);

inventory::collect!(Declared);

/// Returns a registry with the functions of every [`functions!`] block in the program.
pub(crate) fn declared_functions() -> HostRegistry {
    let registry = HostRegistry::default();
    let functions = inventory::iter::<Declared>.into_iter().flat_map(|declared| declared.0);
    functions.for_each(|function| registry.add(function));
    registry
}

/// Declares built-in functions. No other table has to list them.
///
/// ```text
/// functions! {
///     // Types that implement `Function`.
///     impl Ping, Echo;
///
///     /// The help text. This one runs on a blocking thread, with a `&BlockingContext`.
///     "group.delete"(ctx, name: AccountName) { groups::delete(ctx, &name).map(|()| true) }
///
///     /// This one runs on the runtime, with a `CallContext`, and sets its own retcode.
///     async "test.fail"(_, #[serde(default)] why: String) -> Return { Ok(Return::failure(why)) }
/// }
/// ```
///
/// A body returns a `Result` of any serializable value, or with `-> Return` of a `Return`.
macro_rules! functions {
    (@context) => { &$crate::exec::BlockingContext };
    (@context async) => { $crate::exec::CallContext };

    (@output) => { impl serde::Serialize };
    (@output Return) => { brine_runtime::function::Return };

    (@finish $outcome:expr,) => {
        Ok(brine_runtime::function::Return::ok(brine_wire::value::to_value($outcome?)?))
    };
    (@finish $outcome:expr, Return) => { $outcome };

    (@run [] $arguments:ident, $ctx:ident, $($output:ident)?) => {
        $ctx.blocking(move |ctx| functions!(@finish body($arguments, ctx), $($output)?)).await
    };
    (@run [async] $arguments:ident, $ctx:ident, $($output:ident)?) => {
        functions!(@finish body($arguments, $ctx).await, $($output)?)
    };

    (
        $(impl $($implemented:ty),+;)?
        $(
            $(#[doc = $help:literal])+
            $($mode:ident)? $name:literal ($ctx:pat $(, $(#[$rule:meta])* $field:ident: $type:ty)* $(,)?)
            $(-> $output:ident)? $body:block
        )*
    ) => {
        const FUNCTIONS: &[$crate::exec::HostFunction] = &[
            $($($crate::exec::HostFunction::of::<$implemented>(),)+)?
            $({
                #[derive(serde::Deserialize)]
                struct Arguments {
                    $($(#[$rule])* $field: $type,)*
                }

                $($mode)? fn body(
                    Arguments { $($field),* }: Arguments,
                    $ctx: functions!(@context $($mode)?),
                ) -> anyhow::Result<functions!(@output $($output)?)> $body

                impl brine_runtime::function::Function<$crate::exec::CallContext, brine_runtime::function::Return> for Arguments {
                    const NAME: &str = $name;
                    const HELP: &str = concat!($($help),+).trim_ascii_start();

                    async fn run(self, ctx: $crate::exec::CallContext) -> anyhow::Result<brine_runtime::function::Return> {
                        functions!(@run [$($mode)?] self, ctx, $($output)?)
                    }
                }

                $crate::exec::HostFunction::of::<Arguments>()
            },)*
        ];

        inventory::submit!($crate::exec::registry::Declared(FUNCTIONS));
    };
}
pub(crate) use functions;
