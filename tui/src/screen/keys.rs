//! The one table of keys. It drives their handling, the footer, the help and the manual.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::model::Model;
use super::view::Pick;
use Command::*;
use Focus::*;

/// The screen or dialogue that has the keyboard focus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Focus {
    Overview,
    Findings,
    Ops,
    Source,
    Memory,
    Timeline,
    Graph,
    Processes,
    Layers,
    Inspector,
    Manual,
    Choice,
    Quitting,
    Switches,
    Breaks,
    Activities,
    Picker,
}

/// The screens that have a tab.
pub const TABS: &[Focus] =
    &[Overview, Findings, Ops, Source, Memory, Timeline, Graph, Processes, Layers];
const SCREENS: &[Focus] =
    &[Overview, Findings, Ops, Source, Memory, Timeline, Graph, Processes, Layers, Inspector];
const ANYWHERE: &[Focus] = &[];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    Top,
    Bottom,
    Open,
    Back,
    /// `<` and `>`, which each screen gives its own meaning, as it does `+` and `-`.
    Previous,
    Next,
    More,
    Less,
    Reverse,
    NextView,
    Show(Focus),
    NextTab,
    PreviousTab,
    Filter,
    /// The user has finished typing the filter.
    Filtered,
    AllFindings,
    Dataflow,
    Producer,
    Consumer,
    Counterpart,
    Original,
    Why,
    HistoryBack,
    HistoryForward,
    Narrow,
    Freeze,
    Play,
    Slower,
    Faster,
    EarlierStep,
    LaterStep,
    GoToStep,
    SlowestStep,
    Pause,
    Continue,
    ContinueBack,
    NextOp,
    PreviousOp,
    NextStep,
    SaveTensor,
    Add,
    Remove,
    SwitchAll,
    Edit,
    Copy,
    Save,
    Quit,
    Leave,
    Interrupt,
    Suspend,
    // The rest come from the mouse.
    Row(usize),
    /// A row of a screen's second list.
    OtherRow(usize),
    Column(usize),
    /// Narrows to an activity.
    Only(Pick),
    View(usize),
    /// A position on the scrubber, from 0 to 1.
    Scrub(f64),
    /// A row of a flame chart, and a time in it, in nanoseconds.
    FlamePoint(usize, u64),
    Wheel(i8),
}

pub struct Binding {
    pub keys: &'static [(&'static str, Command)],
    /// The label in the footer, or empty if the binding is not shown there.
    pub hint: &'static str,
    pub help: &'static str,
    pub on: &'static [Focus],
    pub when: fn(&Model) -> bool,
}

const fn bind(
    on: &'static [Focus],
    keys: &'static [(&'static str, Command)],
    hint: &'static str,
    help: &'static str,
) -> Binding {
    Binding { keys, hint, help, on, when: |_| true }
}

impl Binding {
    const fn when(self, when: fn(&Model) -> bool) -> Self {
        Self { when, ..self }
    }

    /// All its keys: `↑ ↓ k j`.
    pub fn all_keys(&self) -> String {
        match self.keys {
            [(first, Show(_)), .., (last, _)] => format!("{first}-{last}"),
            keys => keys.iter().map(|(key, _)| *key).collect::<Vec<_>>().join(" "),
        }
    }

    /// The first key for each of its commands.
    pub fn main_keys(&self) -> String {
        let is_first = |&(at, (_, command)): &(usize, &(&str, Command))| {
            self.keys[..at].iter().all(|(_, earlier)| earlier != command)
        };
        self.keys.iter().enumerate().filter(is_first).map(|(_, (key, _))| *key).collect()
    }
}

const LEFT_RIGHT: &[(&str, Command)] = &[("←", Left), ("→", Right), ("h", Left), ("l", Right)];
const ANGLE_BRACKETS: &[(&str, Command)] = &[("<", Previous), (">", Next)];
const PLUS_MINUS: &[(&str, Command)] = &[("+", More), ("-", Less), ("=", More)];
const ENTER: &[(&str, Command)] = &[("enter", Open)];
const PAGING: &[(&str, Command)] =
    &[("pgup", PageUp), ("pgdn", PageDown), ("ctrl-u", PageUp), ("ctrl-d", PageDown)];
const DIGITS: &[(&str, Command)] = &[
    ("1", Show(Overview)),
    ("2", Show(Findings)),
    ("3", Show(Ops)),
    ("4", Show(Source)),
    ("5", Show(Memory)),
    ("6", Show(Timeline)),
    ("7", Show(Graph)),
    ("8", Show(Processes)),
    ("9", Show(Layers)),
];

/// The first binding of a key that applies wins. The footer takes them in order, as room allows.
#[rustfmt::skip]
pub const BINDINGS: &[Binding] = &[
    bind(&[Picker], ENTER, "attach", "watch the selected process"),
    bind(&[Picker], &[("q", Quit), ("esc", Quit)], "quit", "quit"),
    bind(&[Quitting], &[("s", Interrupt)], "stop it", "stop the program, as Ctrl-C would"),
    bind(&[Quitting], &[("l", Leave)], "leave it running", "let it run on, unwatched"),
    bind(&[Choice], ENTER, "go there", "go to what is selected"),
    bind(&[Switches], &[("space", Open), ("enter", Open)], "switch", "switch the selected optimisation").when(Model::is_running),
    bind(&[Switches], &[("a", SwitchAll)], "all", "switch them all off, or on").when(Model::is_running),
    bind(&[Breaks], &[("a", Add), ("enter", Add)], "add", "add a breakpoint"),
    bind(&[Breaks], &[("d", Remove), ("delete", Remove)], "delete", "delete the selected breakpoint"),
    bind(&[Activities], ENTER, "show", "narrow every screen to the selected activity"),
    bind(&[Activities], &[("/", Filter)], "filter", "filter the activities by kind, line or test"),
    bind(&[Manual, Choice, Quitting, Switches, Breaks, Activities], &[("esc", Back), ("q", Back), ("?", Back)], "close", "close the dialogue"),

    bind(SCREENS, &[("c", Continue)], "continue", "continue to the next breakpoint").when(Model::is_paused),
    bind(SCREENS, &[("n", NextOp)], "next op", "run one op").when(Model::is_paused),
    bind(SCREENS, &[("t", NextStep)], "next step", "run to the next step").when(Model::is_paused),
    bind(SCREENS, &[("c", Continue), ("C", ContinueBack)], "search", "search for the next breakpoint, or the one before").when(Model::can_search),
    bind(&[Inspector], &[("n", NextOp), ("N", PreviousOp)], "op", "go to the next op, or the one before").when(|model| !model.is_paused()),
    bind(&[Inspector], &[("N", PreviousOp)], "", "look back at the op before, as it was recorded").when(Model::is_paused),
    bind(&[Inspector], ANGLE_BRACKETS, "tensor", "look at another of the op's tensors"),
    bind(&[Inspector], LEFT_RIGHT, "", "scroll the values sideways").when(Model::is_paused),
    bind(&[Inspector], PLUS_MINUS, "slice", "show the next slice of the values, or the one before").when(Model::is_paused),
    bind(&[Inspector], &[("S", SaveTensor)], ".npy", "save the tensor as a .npy file").when(Model::is_paused),

    bind(&[Overview], ENTER, "open", "open the selected finding or line"),
    bind(&[Findings, Ops, Memory], ENTER, "source", "open the line on the Source screen"),
    bind(&[Overview, Findings], &[("d", Dataflow)], "graph", "show the finding's ops in the graph"),
    bind(&[Layers], ENTER, "open", "open the layer's charts, and from those its ops in the graph"),
    bind(&[Layers], &[("d", Dataflow)], "graph", "show the layer's ops at this step in the graph"),
    bind(&[Findings], &[("v", NextView)], "patch", "show the finding's patch, or the finding again"),
    bind(&[Findings], PAGING, "", "scroll the finding"),
    bind(&[Ops], &[("v", NextView)], "group", "group by op, shape, module, line, region or GPU kernel"),
    bind(&[Memory], &[("v", NextView)], "view", "list what is alive by line or module, the churn, or processes"),
    bind(&[Ops, Memory, Layers], LEFT_RIGHT, "fold", "fold or unfold a row"),
    bind(&[Ops, Memory, Processes, Layers], ANGLE_BRACKETS, "sort", "sort by another column"),
    bind(&[Ops, Memory, Processes, Layers], &[("r", Reverse)], "", "reverse the order"),
    bind(&[Source], ENTER, "step in", "step into the line that this one calls"),
    bind(&[Source], ANGLE_BRACKETS, "costly lines", "go to the previous or next line that took time"),
    bind(&[Source], LEFT_RIGHT, "file", "open another file"),
    bind(&[Timeline], LEFT_RIGHT, "", "select the bar beside this one"),
    bind(&[Timeline], ENTER, "fit", "zoom to the selected bar"),
    bind(&[Timeline], PLUS_MINUS, "zoom", "zoom in or out"),
    bind(&[Timeline], &[("v", NextView)], "view", "show one step, or a flame graph of all time or of the ops"),
    bind(&[Timeline], &[("d", Dataflow)], "graph", "show the op in the graph"),
    bind(&[Timeline], ANGLE_BRACKETS, "", "go to the previous or next repeat, cache hit or match"),
    bind(&[Graph], ENTER, "go in", "go into a box, or from an op to its source line"),
    bind(&[Graph], LEFT_RIGHT, "", "select the box beside this one"),
    bind(&[Graph], PLUS_MINUS, "unfold", "unfold a box where it is, or fold it away"),
    bind(&[Graph], &[("K", Producer), ("J", Consumer)], "walk", "walk to a producer, or to a consumer"),
    bind(&[Graph], &[("w", Why)], "why", "say why this call was no repeat of the last"),
    bind(&[Graph], &[("B", Counterpart)], "backward", "go between a forward op and its backward"),
    bind(&[Graph], &[("R", Original)], "", "go from a repeat to the op that first computed it"),
    bind(&[Graph], ANGLE_BRACKETS, "call", "select the previous or next call of an op"),
    bind(&[Graph], &[("n", NextOp), ("N", PreviousOp)], "", "go to the next op, or the one before"),
    bind(&[Graph], &[("H", HistoryBack), ("L", HistoryForward), ("backspace", HistoryBack)], "", "go back, or forward again"),
    bind(&[Processes], ENTER, "narrow", "narrow every screen to this process, or widen again"),
    bind(&[Processes], &[("v", NextView)], "output", "give the program's output the whole screen"),
    bind(&[Processes], PAGING, "", "scroll the output"),

    bind(SCREENS, &[("space", Play)], "play", "play or pause the replay").when(|model| model.is_replay),
    bind(SCREENS, &[("A", Show(Activities))], "activity", "narrow every screen to one activity, or show all again").when(Model::can_pick),
    bind(SCREENS, &[("[", EarlierStep), ("]", LaterStep)], "step", "go to the previous or next step"),
    bind(SCREENS, &[("W", SlowestStep)], "slowest", "show what the slowest step did that a usual one does not").when(Model::has_a_slowest_step),
    bind(SCREENS, &[(":", GoToStep)], "", "go to a step by its number"),
    bind(SCREENS, &[("{", Slower), ("}", Faster)], "", "play slower or faster").when(|model| model.is_replay),
    bind(SCREENS, &[("space", Freeze)], "freeze", "freeze the screen, not the program").when(|model| !model.is_replay),
    bind(&[Graph], &[("/", Filter)], "search", "search by op, module or shape"),
    bind(TABS, &[("/", Filter)], "filter", "filter what is listed"),
    bind(&[Overview, Findings], &[("a", AllFindings)], "", "also list the findings under 3%"),
    bind(SCREENS, &[("o", Show(Switches))], "optimisations", "switch the runtime's optimisations, and compare").when(Model::has_switches),
    bind(SCREENS, &[("p", Narrow)], "process", "narrow to the next process, and at last to none").when(|model| model.summary.processes.len() > 1),
    bind(SCREENS, &[("x", Pause)], "pause", "pause the program after its next op").when(Model::is_running),
    bind(SCREENS, &[("b", Show(Breaks))], "break", "list and set breakpoints"),
    bind(SCREENS, &[("i", Show(Inspector))], "inspect", "inspect the op's tensors").when(Model::has_an_op),
    bind(SCREENS, &[("e", Edit)], "edit", "open the line in $VISUAL or $EDITOR"),
    bind(SCREENS, &[("y", Copy)], "", "copy what is selected"),
    bind(SCREENS, &[("s", Save)], "", "save the recording so far"),
    bind(ANYWHERE, &[("↑", Up), ("↓", Down), ("k", Up), ("j", Down)], "", "move up or down"),
    bind(ANYWHERE, &[("g", Top), ("G", Bottom), ("home", Top), ("end", Bottom)], "", "move to the top or the bottom"),
    bind(ANYWHERE, PAGING, "", "move by a page"),
    bind(SCREENS, &[("esc", Back)], "", "go back: out of a filter, a zoom, a box, a past step or an activity"),
    bind(SCREENS, DIGITS, "", "open a screen"),
    bind(SCREENS, &[("tab", NextTab), ("shift-tab", PreviousTab)], "", "open the next screen, or the one before"),
    bind(ANYWHERE, &[("ctrl-z", Suspend)], "", "suspend dltop, while the program runs on"),
    bind(ANYWHERE, &[("ctrl-c", Interrupt)], "", "quit, and interrupt a program that dltop started"),
    bind(SCREENS, &[("?", Show(Manual))], "help", "list the keys"),
    bind(SCREENS, &[("q", Quit)], "quit", "quit"),
];

/// The bindings that apply now, except those whose keys are all taken by earlier bindings.
pub fn active(focus: Focus, model: &Model) -> Vec<&'static Binding> {
    let mut active = Vec::<&Binding>::new();
    for binding in BINDINGS.iter().filter(|each| each.on.is_empty() || each.on.contains(&focus)) {
        let is_free = |(key, _): &(&str, Command)| command(&active, key).is_none();
        if (binding.when)(model) && binding.keys.iter().any(is_free) {
            active.push(binding);
        }
    }
    active
}

pub fn picker_bindings() -> Vec<&'static Binding> {
    BINDINGS.iter().filter(|each| each.on.is_empty() || each.on == [Picker]).collect()
}

pub fn command(bindings: &[&Binding], key: &str) -> Option<Command> {
    let mut keys = bindings.iter().flat_map(|binding| binding.keys);
    keys.find(|(name, _)| *name == key).map(|(_, command)| *command)
}

/// A key's name in [`BINDINGS`]. Any character but the space is its own name.
pub fn name(key: KeyEvent) -> String {
    let name = match key.code {
        KeyCode::Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => {
            return format!("ctrl-{letter}");
        }
        KeyCode::Char(' ') => "space",
        KeyCode::Char(character) => return character.to_string(),
        KeyCode::Up => "↑",
        KeyCode::Down => "↓",
        KeyCode::Left => "←",
        KeyCode::Right => "→",
        KeyCode::PageUp => "pgup",
        KeyCode::PageDown => "pgdn",
        KeyCode::Home => "home",
        KeyCode::End => "end",
        KeyCode::Enter => "enter",
        KeyCode::Esc => "esc",
        KeyCode::Tab => "tab",
        KeyCode::BackTab => "shift-tab",
        KeyCode::Backspace => "backspace",
        KeyCode::Delete => "delete",
        _ => "",
    };
    name.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_key_of_the_screens() {
        let manual = include_str!("../../../docs/screens.md");
        let row = |binding: &Binding| {
            let names: Vec<_> = binding.on.iter().map(|focus| format!("{focus:?}")).collect();
            let on = if (1..TABS.len()).contains(&names.len()) {
                names.join(", ")
            } else {
                "any".into()
            };
            format!("| {on} | `{}` | {} |\n", binding.all_keys(), binding.help)
        };
        let on_screens = |each: &&Binding| each.on.first().is_none_or(|on| SCREENS.contains(on));
        let table: String = BINDINGS.iter().filter(on_screens).map(row).collect();
        assert!(manual.contains(&table), "docs/screens.md should hold:\n{table}");
    }
}
