"""autoreg's classes that a saved result may hold. A file has only the tag, so a class can move or be renamed."""

CLASSES = {
    "Result": "autoreg.result:Result",
    "OwnResult": "autoreg.result:OwnResult",
    "Trained": "autoreg.learners.own.runner:Trained",
    "Predictor": "autoreg.finalize.predictor:Predictor",
    "Target": "autoreg.core.target:Target",
    "Estimate": "autoreg.core.estimate:Estimate",
    "Decision": "autoreg.finalize.decision:Decision",
    "Scores": "autoreg.finalize.scoring:Scores",
    "Tested": "autoreg.finalize.scoring:Tested",
    "Record": "autoreg.finalize.record:Record",
    "Curves": "autoreg.finalize.record:Curves",
    "Stopping": "autoreg.finalize.record:Stopping",
    "Trade": "autoreg.search.preference:Trade",
    "SizedTrial": "autoreg.search.preference:SizedTrial",
    "Finding": "autoreg.core.finding:Finding",
    "Action": "autoreg.core.finding:Action",
    "Provenance": "autoreg.finalize.incumbent:Provenance",
    "Comparison": "autoreg.finalize.incumbent:Comparison",
    "DataNeeds": "autoreg.needs.answer:DataNeeds",
    "FittedEstimator": "autoreg.learners.sklearn.fitted:FittedEstimator",
    "FittedNetwork": "autoreg.learners.torch.models.fitted:FittedNetwork",
    "CallSpec": "autoreg.learners.torch.inspect.call_spec:CallSpec",
    "Form": "autoreg.learners.torch.inspect.call_spec:Form",
}
TAGS = {home: tag for tag, home in CLASSES.items()}
MODEL_TAGS = {tag for tag, home in CLASSES.items() if home.startswith("autoreg.learners.")}
"""Those that only predicting needs. Loading one imports torch or scikit-learn."""
