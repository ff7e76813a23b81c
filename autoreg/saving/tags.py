"""autoreg's classes that a saved result may hold. A file has only the tag, so a class can move or be renamed."""

CLASSES = {
    "Result": "autoreg.result:Result",
    "Predictor": "autoreg.predictor:Predictor",
    "Target": "autoreg.data.targets:Target",
    "Estimate": "autoreg.estimate:Estimate",
    "Scores": "autoreg.scoring:Scores",
    "Tested": "autoreg.scoring:Tested",
    "Record": "autoreg.record:Record",
    "Curves": "autoreg.record:Curves",
    "Stopping": "autoreg.record:Stopping",
    "Finding": "autoreg.diagnosis.finding:Finding",
    "Action": "autoreg.diagnosis.finding:Action",
    "Provenance": "autoreg.incumbent:Provenance",
    "Comparison": "autoreg.incumbent:Comparison",
    "DataNeeds": "autoreg.needs.answer:DataNeeds",
    "FittedEstimator": "autoreg.learners.sklearn.fitted:FittedEstimator",
    "FittedNetwork": "autoreg.learners.torch.fitted:FittedNetwork",
    "Convention": "autoreg.learners.torch.calling:Convention",
    "Form": "autoreg.learners.torch.fitted:Form",
}
TAGS = {home: tag for tag, home in CLASSES.items()}
MODEL_TAGS = {tag for tag, home in CLASSES.items() if home.startswith("autoreg.learners.")}
"""Those that only predicting needs. Loading one imports torch or scikit-learn."""
