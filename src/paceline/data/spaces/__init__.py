"""Converting between values of Gymnasium spaces and the flat arrays that Paceline works on."""

from paceline.data.spaces.actions import ActionLayout
from paceline.data.spaces.observations import MASK_KEY, Inputs, ObservationLayout

__all__ = ["MASK_KEY", "ActionLayout", "Inputs", "ObservationLayout"]
