"""The backend of a zoogate gateway, over gRPC or shared memory."""
