"""The types inside results, for annotations and `isinstance`. Only graphpass makes them."""

from graphpass.analysis.inspection import (
    ClusterSummary,
    FunctionSummary,
    MetaGraphSummary,
    PortSummary,
    SignatureSummary,
    TensorSummary,
    Versions,
    Weights,
)
from graphpass.api.repair import Repair
from graphpass.auditing.findings import Audited, Unreadable
from graphpass.auditing.findings import Place as FindingPlace
from graphpass.auditing.rule import Rule
from graphpass.compilation.result import MaxBatch, Program
from graphpass.diffing.changes import Change, Detail, WeightChange
from graphpass.diffing.changes import Place as ChangePlace
from graphpass.diffing.interface import InterfaceChange
from graphpass.measuring.result import Candidate, Layer, Measurement
from graphpass.planning.plan import Cluster, HostGroup, HostLoop, HostNode, Shard
from graphpass.planning.plan import ClusterTensor as Tensor
from graphpass.proof.result import Difference, Proof
from graphpass.proof.result import Place as DifferencePlace
from graphpass.rehearsal.result import ClusterRuns
from graphpass.transforms.result import Pass, PassResult
from graphpass.verification.result import (
    ClusterCheck,
    Comparison,
    FirstDifference,
    Loss,
    OutputComparison,
    Relation,
    RowDifference,
)

__all__ = [
    "Audited",
    "Candidate",
    "Change",
    "ChangePlace",
    "Cluster",
    "ClusterCheck",
    "ClusterRuns",
    "ClusterSummary",
    "Comparison",
    "Detail",
    "Difference",
    "DifferencePlace",
    "FindingPlace",
    "FirstDifference",
    "FunctionSummary",
    "HostGroup",
    "HostLoop",
    "HostNode",
    "InterfaceChange",
    "Layer",
    "Loss",
    "MaxBatch",
    "Measurement",
    "MetaGraphSummary",
    "OutputComparison",
    "Pass",
    "PassResult",
    "PortSummary",
    "Program",
    "Proof",
    "Relation",
    "Repair",
    "RowDifference",
    "Rule",
    "Shard",
    "SignatureSummary",
    "Tensor",
    "TensorSummary",
    "Unreadable",
    "Versions",
    "WeightChange",
    "Weights",
]
