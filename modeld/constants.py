"""What the models were trained with."""

FRAME_RATE = 20
FRAME_SKIP = 4  # the policy sees its history at 5 Hz
POLICY_ROWS = 25
FEATURES = 512
DESIRES = 8
DRIVING_SIZE = (512, 256)
MONITORING_SIZE = (1440, 960)
