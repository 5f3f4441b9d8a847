//! Folds dltop's events into a profile and its findings.
