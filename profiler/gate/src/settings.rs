//! The configuration: `dltop.toml`, or `[tool.dltop]` in `pyproject.toml`.

use std::path::{Path, PathBuf};

use dltop_analysis::Rule;
use dltop_trace::quantity;
use globset::GlobBuilder;
use toml::de::DeTable;

use crate::document::{Document, Error, Key, Value};
use crate::suppression::{PathIgnore, TestIgnore};
use crate::{Budget, Measure, TestPattern, rule_named};

const OTHER_KEYS: [&str; 5] = ["deny", "baseline", "warm-up-steps", "ignore", "rules"];

/// What a project asks of its runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// The file that they were read from.
    pub file: Option<PathBuf>,
    /// The budgets, at most one for each measure and rule.
    pub budgets: Vec<Budget>,
    /// The baseline to compare with.
    pub baseline: Option<PathBuf>,
    /// The first steps to leave out.
    pub warm_up_steps: Option<u64>,
    pub(crate) ignores: Vec<PathIgnore>,
    pub(crate) ignored_tests: Vec<TestIgnore>,
}

impl Settings {
    /// The settings in `folder` or the nearest folder above it that has any.
    pub fn find(folder: &Path) -> Result<Self, Error> {
        let candidates = folder
            .ancestors()
            .flat_map(|at| ["dltop.toml", "pyproject.toml"].map(|name| at.join(name)));
        for path in candidates.filter(|path| path.is_file()) {
            let document = Document::read(&path)?;
            // A `pyproject.toml` that is broken is none of our business unless it speaks of us.
            if (!is_pyproject(&path) || document.text.contains("dltop"))
                && let Some(settings) = Self::of(&document)?
            {
                return Ok(settings);
            }
        }
        Ok(Self::default())
    }

    /// The settings in one file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::of(&Document::read(path)?)?
            .ok_or_else(|| Error::about(path, "it has no [tool.dltop] table"))
    }

    /// Adds a budget, in place of any for the same measure and rule.
    pub fn set(&mut self, budget: Budget) {
        self.budgets.retain(|other| (other.measure, other.rule) != (budget.measure, budget.rule));
        self.budgets.push(budget);
    }

    /// Suppresses the findings of some tests, as `--ignore-test` asks.
    pub fn ignore_test(&mut self, pattern: TestPattern) {
        let position = "--ignore-test".to_owned();
        self.ignored_tests.push(TestIgnore { pattern, position, rule: None });
    }

    fn of(document: &Document) -> Result<Option<Self>, Error> {
        let whole = document.parse()?;
        let tool =
            whole.get("tool").and_then(|tools| tools.get_ref().as_table()?.get_key_value("dltop"));
        let table = match tool {
            Some((key, value)) if is_pyproject(&document.path) || whole.len() == 1 => {
                document.table(key, value)?
            }
            None if is_pyproject(&document.path) => return Ok(None),
            _ => &whole,
        };
        let file = std::path::absolute(&document.path)
            .map_err(|error| Error::about(&document.path, error))?;
        let mut settings = Self { file: Some(file), ..Self::default() };
        for (key, value) in table {
            settings.read_key(document, key, value)?;
        }
        Ok(Some(settings))
    }

    fn read_key(
        &mut self,
        document: &Document,
        key: &Key<'_>,
        value: &Value<'_>,
    ) -> Result<(), Error> {
        match &**key.get_ref() {
            "deny" => {
                for item in document.items(value) {
                    let rule = rule_named(document.string(key, item)?)
                        .map_err(|why| document.error(item, why))?;
                    self.set(Budget::deny(rule));
                }
            }
            "baseline" => {
                self.baseline = Some(document.path.with_file_name(document.string(key, value)?));
            }
            "warm-up-steps" => {
                let whole = |text: &str| {
                    let steps = quantity::count(text).ok().filter(|steps| steps.fract() == 0.0);
                    steps.ok_or_else(|| "it must be a whole number, 0 or more".to_owned())
                };
                self.warm_up_steps = Some(document.quantity(key, value, whole)? as u64);
            }
            "ignore" => self.read_ignores(document, key, value, None)?,
            "rules" => {
                for (name, table) in document.table(key, value)? {
                    let rule =
                        rule_named(name.get_ref()).map_err(|why| document.error(name, why))?;
                    self.read_rule(document, rule, document.table(name, table)?)?;
                }
            }
            name => {
                let known =
                    Measure::LIMITED.iter().map(|measure| measure.threshold()).chain(OTHER_KEYS);
                let measure = Measure::LIMITED.iter().find(|measure| measure.threshold() == name);
                let &measure = measure.ok_or_else(|| document.unknown_key(key, known))?;
                self.set(Budget::new(
                    measure,
                    None,
                    document.quantity(key, value, |text| measure.limit(text))?,
                ));
            }
        }
        Ok(())
    }

    fn read_rule(
        &mut self,
        document: &Document,
        rule: Rule,
        table: &DeTable<'_>,
    ) -> Result<(), Error> {
        let measures =
            || Measure::LIMITED.iter().copied().filter(|measure| measure.is_of_findings());
        for (key, value) in table {
            if key.get_ref() == "ignore" {
                self.read_ignores(document, key, value, Some(rule))?;
            } else if let Some(measure) =
                measures().find(|measure| key.get_ref() == measure.threshold())
            {
                self.set(Budget::new(
                    measure,
                    Some(rule),
                    document.quantity(key, value, |text| measure.limit(text))?,
                ));
            } else {
                return Err(
                    document.unknown_key(key, measures().map(Measure::threshold).chain(["ignore"]))
                );
            }
        }
        Ok(())
    }

    fn read_ignores(
        &mut self,
        document: &Document,
        key: &Key<'_>,
        value: &Value<'_>,
        rule: Option<Rule>,
    ) -> Result<(), Error> {
        for item in document.items(value) {
            let pattern = document.string(key, item)?;
            let position = document.position(item);
            if pattern.contains("::") {
                let pattern =
                    TestPattern::parse(pattern).map_err(|why| document.wrong(key, item, &why))?;
                self.ignored_tests.push(TestIgnore { pattern, position, rule });
                continue;
            }
            let plain = pattern.trim_start_matches("./").trim_matches('/');
            if plain.trim().is_empty() {
                return Err(document.wrong(key, item, "a pattern must name a file or a folder"));
            }
            // As in `.gitignore`, a name with no slash before or within it matches at any depth.
            let anchored = pattern.trim_end_matches('/').contains('/');
            let glob = GlobBuilder::new(&format!("{}{plain}", if anchored { "" } else { "**/" }))
                .literal_separator(true)
                .build();
            let glob =
                glob.map_err(|error| document.wrong(key, item, &error.kind().to_string()))?;
            let pattern = pattern.to_owned();
            self.ignores.push(PathIgnore { pattern, position, rule, glob: glob.compile_matcher() });
        }
        Ok(())
    }
}

fn is_pyproject(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name == "pyproject.toml")
}
